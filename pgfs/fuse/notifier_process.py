"""Tells the kernel to drop what it has cached. Run as a script; of pgfs it imports only event_calls.

A notice can block until the daemon has answered some request, so the daemon cannot send it itself,
and a thread would fight it for the interpreter once for each notice.

Arguments: a descriptor of the FUSE connection, and one that reaches its end when no daemon will serve it again.
Each message on stdin is a list of (kind, argument...) and is answered with the number that failed.
"""

import contextlib
import errno
import marshal
import os
import struct
import sys
import threading
import time

TYPE_CHECKING = False  # importing typing would slow each mount
if TYPE_CHECKING:
    from pgfs.fuse import event_calls
else:
    sys.path.append(os.path.dirname(__file__))
    import event_calls

_INVALIDATE_INODE, _INVALIDATE_ENTRY, _PRUNE = 2, 3, 9
_HEADER = struct.Struct("=IiQ")
_LARGEST_REQUEST = 8 << 20
_LOOKUP_ATTEMPTS = 200
_TOO_LONG = b"-" * 4095  # for any filesystem, so nothing is ever made


def _notify(connection: int, code: int, body: bytes) -> None:
    os.write(connection, _HEADER.pack(_HEADER.size + len(body), code, 0) + body)


def _carry_out(connection: int, task: tuple[str, int, bytes]) -> None:
    kind, inode, name = task
    if kind == "name":
        _notify(connection, _INVALIDATE_ENTRY, struct.pack("=QII", inode, len(name), 0) + name + b"\0")
    elif kind == "inode":
        _notify(connection, _INVALIDATE_INODE, struct.pack("=Qqq", inode, 0, 0))
    elif kind == "prune":
        _notify(connection, _PRUNE, struct.pack("=IIQ", inode, 0, 0) + name)
    elif kind == "lock":
        _pass_through_lock(name)
    elif kind == "event":
        _simulate(connection, name)
    elif kind == "probe":
        _probe(connection, inode, name)
    else:
        _look_up(name)


def _probe(connection: int, directory: int, path: bytes) -> None:
    """Fails unless a notice finds the absence that a lookup has just left in the kernel's cache."""
    _look_up(path)
    try:
        _carry_out(connection, ("name", directory, os.path.basename(path)))
    except FileNotFoundError:
        raise OSError(errno.EOPNOTSUPP, "absences are not dropped") from None


def _pass_through_lock(path: bytes) -> None:
    """mkdir takes the directory's lock before it judges the name, the permissions, or a read-only mount."""
    with contextlib.suppress(OSError), event_calls.entered(path) as directory:
        os.mkdir(_TOO_LONG, dir_fd=directory)


def _simulate(connection: int, arguments: bytes) -> None:
    def drop(directory: int, name: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            _carry_out(connection, ("name", directory, name))

    call, top, spots, is_directory = marshal.loads(arguments)
    event_calls.perform(call, top, spots, is_directory, drop)


def _look_up(path: bytes) -> None:
    """The kernel cannot move a directory to its new name while a rename is under way, and says ESTALE."""
    for _ in range(_LOOKUP_ATTEMPTS):
        try:
            os.lstat(path)
            return
        except OSError as error:
            if error.errno != errno.ESTALE:
                return
        time.sleep(0.001)


def _fail_requests_after_death(connection: int, lifeline: int) -> None:
    """A notice that waits for a dead daemon cannot be killed, and would hang the mount's users for ever."""
    os.read(lifeline, 1)
    while True:
        try:
            (unique,) = struct.unpack_from("=Q", os.read(connection, _LARGEST_REQUEST), 8)
            os.write(connection, _HEADER.pack(_HEADER.size, -errno.ENOTCONN, unique))
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                return


def main() -> None:
    connection, lifeline = int(sys.argv[1]), int(sys.argv[2])
    watcher = threading.Thread(target=_fail_requests_after_death, args=(connection, lifeline), daemon=True)
    watcher.start()
    with contextlib.suppress(EOFError, ValueError, BrokenPipeError):
        while True:
            (length,) = struct.unpack("=Q", sys.stdin.buffer.read(8).ljust(8, b"\0"))
            failures = 0
            for task in marshal.loads(sys.stdin.buffer.read(length)):
                try:
                    _carry_out(connection, task)
                except OSError as error:
                    failures += error.errno not in (errno.ENOENT, errno.ENODEV, errno.ENOTDIR)
            os.write(1, b"%d\n" % failures)
    os._exit(0)


if __name__ == "__main__":
    main()
