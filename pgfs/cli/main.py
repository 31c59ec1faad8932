"""The `pgfs` program. It hands an everyday command to the command server, and runs any other itself.

Importing pgfs takes several times as long as such a command, so this module imports almost nothing: socket, signal or
typing would each add a tenth. command_server.py describes the exchange.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys
import zlib

from pgfs.cli import COMPLETING, ENDED, OWN_PROCESS, STARTUP_VARIABLES
from pgfs.util.home import home_path

_PAGED = {"log", "diff", "blame", "grep"}
_SERVED = _PAGED | {
    "status", "workspaces", "savepoint", "savepoints", "rollback", "restore", "undo", "redo", "cat", "ls", "hash",
    "fork", "branches", "merge", "tasks", "steps", "revert", "effects", "du", "check", "attachment", "drills",
    "decisions",
}  # fmt: skip
_UNSERVED_OPTIONS = {"--dsn", "--driver", "--attach", "--follow", "-f"}
"""They hide a password, start programs, read files with the caller's rights, or wait for long."""
_ANSWER_SECONDS = 1


def main() -> None:
    arguments, absent_server = sys.argv[1:], None
    words = _after_place(arguments)
    if _may_be_served(words):
        address = _address()
        try:
            if (status := _served(address, arguments)) is not None:
                os._exit(status)
        except (FileNotFoundError, ConnectionRefusedError):
            absent_server = address
    gc.disable()  # imports make many objects and no garbage
    if _runs_on_a_branch(words):
        from contextlib import suppress

        from pgfs.daemon import early_daemon

        with suppress(OSError):  # the command tries again, and reports it
            early_daemon.start(f"{home_path()}/runs")
    from pgfs.cli import program

    program.main(absent_server)


def _after_place(words: list[str]) -> list[str]:
    while words[:1] in (["-C"], ["-w"]):
        words = words[2:]
    return words


def _runs_on_a_branch(words: list[str]) -> bool:
    """A guess, since a daemon that is not needed does no harm."""
    options = words[: words.index("--")] if "--" in words else words[:2]
    return words[:1] == ["run"] and any(word.partition("=")[0] == "--branch" for word in options)


def _may_be_served(words: list[str]) -> bool:
    is_everyday = words[:2] == ["db", "url"] or (words and words[0] in _SERVED)
    if not is_everyday or any(word.partition("=")[0] in _UNSERVED_OPTIONS for word in words):
        return False
    if not (sys.stdin and sys.stdout and sys.stderr) or COMPLETING in os.environ:
        return False
    if os.environ.get("LD_PRELOAD"):  # a worker would lack what it changes, such as the clock
        return False
    return not (words[0] in _PAGED and os.isatty(0) and os.isatty(1))  # a pager needs the terminal's job control


def _address() -> str:
    """Each installation of pgfs has a server of its own, and so has each setting of what Python reads as it starts."""
    variables = sorted(item for item in os.environ.items() if item[0] in STARTUP_VARIABLES)
    traits = ascii((sys.executable, __file__, sys.getfilesystemencoding(), variables))
    return f"{home_path()}/commands/{zlib.crc32(traits.encode()):08x}.sock"


def _served(address: str, arguments: list[str]) -> int | None:
    """The exit status, or None if the server has left the command to this process."""
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    on_interrupt = _signal.getsignal(_signal.SIGINT)
    try:
        if not (worker := _offer(link, address, arguments)):
            return None
        if on_interrupt != _signal.SIG_IGN:
            _signal.signal(_signal.SIGINT, lambda number, _: os.kill(worker, number))
        answer = _hand_over(link)
    finally:
        _signal.signal(_signal.SIGINT, on_interrupt)
        link.close()
    if not answer:
        os.write(2, ENDED)
    return None if answer == OWN_PROCESS else int(answer or 1)


def _offer(link: _socket.socket, address: str, arguments: list[str]) -> int | None:
    """The pid of the worker that runs the command. It does nothing until it is told to, so giving up is safe."""
    directory, name = os.path.split(address)
    request = marshal.dumps((arguments, dict(os.environb), sys.stdout.encoding, sys.stdout.errors))
    try:
        link.settimeout(_ANSWER_SECONDS)
        opened = os.open(directory, os.O_PATH)  # a socket's path may be too long for its address
        try:
            link.connect(f"/proc/self/fd/{opened}/{name}")
        finally:
            os.close(opened)
        peer = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if int.from_bytes(peer[4:8], sys.byteorder) != os.geteuid():
            return None
        link.send(request)
        if not (worker := link.recv(16)):
            return None
    except (FileNotFoundError, ConnectionRefusedError):
        raise
    except OSError:
        return None
    return int(worker)


def _hand_over(link: _socket.socket) -> bytes:
    """Lets the worker begin, and returns its answer. That is empty if it was killed.

    The streams go only now: in the queue of a stuck server, they would stay open after this process has ended.
    """
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    link.settimeout(None)
    try:
        link.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    except OSError:
        return OWN_PROCESS
    try:
        return link.recv(16)
    except ConnectionError:
        return b""


if __name__ == "__main__":
    main()
