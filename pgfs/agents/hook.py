"""Sends an agent's event to the mount's daemon, and prints the answer. Arguments: the agent, the phase, PGFS_HOME.

It runs twice for each tool call, so it imports almost nothing: json and socket would double its time. It exits with 0
after an answer. With 3 the launcher denies the call, and with any other status the launcher decides itself.
"""

import _json
import _socket
import posix
import sys

_SILENCE_SECONDS, _ATTEMPTS = 5, 3
_KIND = b" - fuse.pgfs "
_UNANSWERED, _UNANSWERED_AND_CLOSED = 1, 3
_PATH_KEYS = (
    "file_path", "filePath", "notebook_path", "path", "source", "destination", "dir_path", "workdir",
    "working_directory", "cwd",
)  # fmt: skip
_CONTEXT = 'ontext": "'  # the end of additionalContext and of additional_context
_BETWEEN_WORDS = b" \t\n;&|<>()`=:,"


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
    """The paths that decide which mounts get the event: the tool's file, its directory, and the project.

    The project's policy applies even to a tool that works outside the project.
    """
    arguments, roots = fields.get("tool_input"), fields.get("workspace_roots")
    named = [arguments.get("file_path") if isinstance(arguments, dict) else None, fields.get("cwd")]
    named += roots if isinstance(roots, list) else []
    found = [path.encode("utf-8", "replace") for path in named if isinstance(path, str)]
    return [*found, posix.readlink(b"/proc/self/cwd"), posix.environ.get(agent.upper().encode() + b"_PROJECT_DIR", b"")]


def _mentions(fields: dict[str, object]) -> bytes:
    """The tool's command and paths, without their quoting. They show when an agent outside a mount reaches into it."""
    arguments = fields.get("tool_input")
    given = arguments if isinstance(arguments, dict) else {"command": arguments}
    script = given.get("command") or given.get("cmd") or given.get("input") or given.get("patchText")
    if fields.get("tool_name") in ("apply_patch", "Edit") and isinstance(script, str):
        script = [line for line in script.split("\n") if line.startswith("*** ")]
    words = [*(script if isinstance(script, list) else [script]), *map(given.get, _PATH_KEYS)]
    return _unquoted(" ".join(word for word in words if isinstance(word, str)).encode("utf-8", "replace"))


def _unquoted(text: bytes) -> bytes:
    return text.translate(bytes.maketrans(_BETWEEN_WORDS, b" " * len(_BETWEEN_WORDS)), b"\"'\\{}")


def _spellings(top: bytes, directory: bytes) -> list[bytes]:
    """The ways in which a word can name the mount point: absolute, below the home directory, or relative."""
    own, here = top.split(b"/"), directory.rstrip(b"/").split(b"/")
    shared = next((n for n in range(len(here), 0, -1) if own[:n] == here[:n]), 0)
    relative = b"/".join([b".."] * (len(here) - shared) + own[shared:])
    spellings = [top, relative, b"./" + relative]
    if (home := posix.environ.get(b"HOME", b"").rstrip(b"/")) and top.startswith(home + b"/"):
        spellings += [start + top[len(home) :] for start in (b"~", b"$HOME")]
    return [b" " + _unquoted(each) + end for each in spellings if each for end in (b" ", b"/")]


def _used(fields: dict[str, object], home: str) -> list[str]:
    """The keys of the mounts that the session has made steps in."""
    try:
        name = str(fields.get("session_id") or fields["conversation_id"]).encode()[-64:].hex()
        with open(f"{home}/agents/{name}.mounts", "rb", buffering=0) as file:
            return file.readall().decode().split()
    except (OSError, KeyError, ValueError):
        return []


def _mounts(fields: dict[str, object], agent: str, keys: list[str]) -> dict[str, tuple[bytes, bytes]]:
    """The mounts that the event concerns.

    For each key: the mount point, and the directory of the tree that shows there.
    """
    table: list[tuple[int, int, bytes, bytes, str]] = []
    found: dict[str, tuple[bytes, bytes]] = {}
    with open("/proc/self/mountinfo", "rb", buffering=0) as file:
        for line in file.readall().split(b"\n"):
            own, kind, shared = line.partition(_KIND)
            if kind and not (key := shared.split(b" ")[0].rpartition(b":")[2].decode()).endswith("-past"):
                root, top = (_unescape(field) for field in own.split(b" ")[3:5])
                table.append((len(top), len(table), top, root, key))
    places, mentions, others = _places(fields, agent), b" " + _mentions(fields) + b" ", []
    directory = str(fields.get("cwd") or "").encode("utf-8", "replace") or places[-1]
    around = [[mount for mount in table if (place + b"/").startswith(mount[2] + b"/")] for place in places]
    for mount in sorted(table, reverse=True):  # a path counts only for the innermost mount, and the one on top
        for spelling in _spellings(mount[2], directory):
            if spelling in mentions:
                mentions = mentions.replace(spelling, b" \0" + spelling[-1:])
                others.append(mount)
    others += [mount for mount in table if mount[4] in keys]
    for _, _, top, root, key in [*map(max, filter(None, around)), *others]:
        found.setdefault(key, (top, root))
    return found


def _unescape(field: bytes) -> bytes:
    first, *rest = field.split(b"\\")
    return first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest)


def _ask_again_after_a_takeover(directory: str, request: bytes, notices: list[dict[str, object]]) -> str:
    for _ in range(_ATTEMPTS - 1):
        try:
            return _ask(directory, request, notices)
        except ConnectionResetError:
            pass
    return _ask(directory, request, notices)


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
    raise ConnectionResetError


def _main() -> int:
    agent, phase, home = sys.argv[1:]
    fields, answer, asked = _decode(event := sys.stdin.buffer.read()), "", ""
    for key, (top, root) in _mounts(fields, agent, [] if phase == "before" else _used(fields, home)).items():
        where = f'"top":"{top.hex()}","root":"{root.hex()}","asked":"{asked}"'
        what = f'"size":{len(event)},"is_before":{"true" if phase == "before" else "false"}'
        request = f'{{"type":"Hook","agent":"{agent}",{where},{what}}}\n'.encode()
        notices: list[dict[str, object]] = []
        try:
            reply = _ask_again_after_a_takeover(f"{home}/mounts/{key}", request + event, notices)
            if reply and _CONTEXT not in reply:  # a denial
                answer = reply
                break
            if reply:  # the other mounts must still judge the call, and may have more to tell
                answer = answer.rpartition('"')[0] + "\\n" + reply.partition(_CONTEXT)[2] if answer else reply
            asked += f" {key}"
        except OSError:
            is_held = any(notice.get("holds") for notice in notices)
            if is_held or (phase == "before" and posix.access(f"{home}/mounts/{key}/fail-closed", 0)):
                return _UNANSWERED_AND_CLOSED
    if not (answer or asked):
        return _UNANSWERED
    wants_json = agent != "claude" or "conversation_id" in fields  # which is Cursor's
    posix.write(1, (answer or "{}" * wants_json).encode())
    return 0


if __name__ == "__main__":
    posix._exit(_main())
