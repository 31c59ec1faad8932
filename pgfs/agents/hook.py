"""Hands an agent's event to the mount's daemon, and prints the answer. Arguments: the agent, the phase, PGFS_HOME.

It runs twice for each tool call, so it is a script that imports next to nothing: json and socket would double its time.
It exits with 0 after an answer. Otherwise the launcher decides, and 3 tells it to deny.
"""

import _json
import _socket
import posix
import sys

_SILENCE_SECONDS = 5
_KIND = b" - fuse.pgfs "
_UNANSWERED, _UNANSWERED_AND_CLOSED = 1, 3


class _Syntax:
    strict, object_hook, object_pairs_hook = False, None, None
    parse_float, parse_int, parse_constant = float, int, float


def _decode(raw: bytes) -> dict[str, object]:
    try:
        value = _json.make_scanner(_Syntax())(raw.decode("utf-8", "replace").lstrip("\ufeff \t\r\n"), 0)[0]  # type: ignore[arg-type]
    except Exception:  # the daemon says what is wrong with it
        return {}
    return value if isinstance(value, dict) else {}


def _places(fields: dict[str, object], agent: str) -> list[bytes]:
    """The file that the tool names, where it runs, and the project, whose policy holds wherever it goes."""
    arguments = fields.get("tool_input")
    named = [arguments.get("file_path") if isinstance(arguments, dict) else None, fields.get("cwd")]
    found = [path.encode("utf-8", "replace") for path in named if isinstance(path, str)]
    return [*found, posix.readlink(b"/proc/self/cwd"), posix.environ.get(agent.upper().encode() + b"_PROJECT_DIR", b"")]


def _used(fields: dict[str, object], home: str) -> list[str]:
    """The keys of the mounts that the session has made steps in."""
    try:
        name = str(fields["session_id"]).encode()[-64:].hex()
        with open(f"{home}/agents/{name}.mounts", "rb", buffering=0) as file:
            return file.readall().decode().split()
    except (OSError, KeyError, ValueError):
        return []


def _mounts(places: list[bytes], keys: list[str]) -> dict[str, tuple[bytes, bytes]]:
    """For the key of each: where it is, and what part of its tree shows there."""
    table: list[tuple[int, int, bytes, bytes, str]] = []
    found: dict[str, tuple[bytes, bytes]] = {}
    with open("/proc/self/mountinfo", "rb", buffering=0) as file:
        for line in file.readall().split(b"\n"):
            own, kind, shared = line.partition(_KIND)
            if kind and not (key := shared.split(b" ")[0].rpartition(b":")[2].decode()).endswith("-past"):
                root, top = (_unescape(field) for field in own.split(b" ")[3:5])
                table.append((len(top), len(table), top, root, key))
    around = [[mount for mount in table if (place + b"/").startswith(mount[2] + b"/")] for place in places]
    for _, _, top, root, key in [*map(max, filter(None, around)), *(mount for mount in table if mount[4] in keys)]:
        found.setdefault(key, (top, root))
    return found


def _unescape(field: bytes) -> bytes:
    first, *rest = field.split(b"\\")
    return first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest)


def _ask(directory: str, request: bytes, notices: list[dict[str, object]]) -> str:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.settimeout(_SILENCE_SECONDS)
    connection.connect(f"/proc/self/fd/{posix.open(directory, posix.O_PATH)}/control.sock")
    try:  # noqa: SIM105
        connection.sendall(request)
    except ConnectionError:  # it answers without reading all of an event that is too large
        pass
    received = b""
    while piece := connection.recv(1 << 16):
        *lines, received = (received + piece).split(b"\n")
        for reply in map(_decode, lines):
            if "notice" not in reply:
                if not isinstance(answer := reply.get("result"), str):
                    raise ConnectionError
                return answer
            notices.append(reply)
    raise ConnectionError


def _main() -> int:
    agent, phase, home = sys.argv[1:]
    fields, answer, asked = _decode(event := sys.stdin.buffer.read()), "", ""
    for key, (top, root) in _mounts(_places(fields, agent), [] if phase == "before" else _used(fields, home)).items():
        where = f'"top":"{top.hex()}","root":"{root.hex()}","asked":"{asked}"'
        what = f'"size":{len(event)},"is_before":{"true" if phase == "before" else "false"}'
        request = f'{{"type":"Hook","agent":"{agent}",{where},{what}}}\n'.encode()
        notices: list[dict[str, object]] = []
        try:
            if answer := _ask(f"{home}/mounts/{key}", request + event, notices):
                break
            asked += f" {key}"
        except OSError:
            is_held = any(notice.get("holds") for notice in notices)
            if is_held or (phase == "before" and posix.access(f"{home}/mounts/{key}/fail-closed", 0)):
                return _UNANSWERED_AND_CLOSED
    if not (answer or asked):
        return _UNANSWERED
    posix.write(1, (answer or "{}" * (agent != "claude")).encode())
    return 0


if __name__ == "__main__":
    posix._exit(_main())
