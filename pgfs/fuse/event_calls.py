"""The system calls by which the notifier has the kernel raise events. It imports nothing of pgfs.

They look as if they changed the tree. The daemon knows the notifier's pid, and only pretends: see event_replies.py.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator

STAGE = b"?" * 257
"""No file can have this name. For the notifier alone it leads to a directory that nobody else sees, or watches."""
SUBJECT = b"subject"
"""In that directory, the real inode that an event is about."""

_ATTEMPTS = 5
_OVERTAKEN = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ESTALE)
_AT_FDCWD, _UTIME_NOW, _UTIME_OMIT = -100, (1 << 30) - 1, (1 << 30) - 2

Spot = tuple[bytes | None, int, bytes]
"""A directory's path, or None for a removed one, which is the subject; its node; and a name in it."""


@contextlib.contextmanager
def entered(path: bytes) -> Iterator[int]:
    """Name by name, since a whole path may be longer than the kernel takes. It follows no link."""
    directory = os.open(b"/", os.O_PATH)
    try:
        for name in filter(None, path.split(b"/")):
            directory, above = os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=directory), directory
            os.close(above)
        yield directory
    finally:
        os.close(directory)


def perform(call: str, top: bytes, spots: list[Spot], is_directory: bool, drop: Callable[[int, bytes], None]) -> None:
    """`drop` makes the kernel forget a name, and so ask the daemon. If a program caches it again, this retries."""
    with contextlib.ExitStack() as stack:
        places = [(stack.enter_context(_verified(top, path)), name) for path, _, name in spots]
        if not spots:
            places = [(stack.enter_context(entered(top + b"/" + STAGE)), SUBJECT)]
        if call in ("create", "delete", "move"):
            for attempts_left in reversed(range(_ATTEMPTS)):
                for _, node, name in spots:
                    drop(node, name)
                try:
                    _change_name(call, places, is_directory)
                    break
                except OSError as error:
                    if not attempts_left or error.errno not in _OVERTAKEN:
                        raise
        else:
            _touch(call, *places[0])


@contextlib.contextmanager
def _verified(top: bytes, path: bytes | None) -> Iterator[int]:
    """By now the path may lead elsewhere, where the calls would be real. Only the intended directory shows STAGE."""
    with entered(top + (b"/" + STAGE + b"/" + SUBJECT if path is None else path)) as directory:
        os.lstat(STAGE, dir_fd=directory)
        yield directory


def _change_name(call: str, places: list[tuple[int, bytes]], is_directory: bool) -> None:
    directory, name = places[0]
    if call == "move":
        other, new_name = places[1] if places[1:] else (directory, SUBJECT + b"-moved")
        os.rename(name, new_name, src_dir_fd=directory, dst_dir_fd=other)
    elif call == "create":
        (os.mkdir if is_directory else os.mknod)(name, dir_fd=directory)
    else:
        (os.rmdir if is_directory else os.unlink)(name, dir_fd=directory)


def _touch(call: str, directory: int, name: bytes) -> None:
    file = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
    try:
        found, path = os.fstat(file), b"/proc/self/fd/%d" % file
        if found.st_dev != os.fstat(directory).st_dev or stat.S_ISLNK(found.st_mode):  # it would be a real one
            return
        if call == "attributes":
            os.utime(path)
        elif stat.S_ISREG(found.st_mode):
            _set_only_mtime(path)
            if call == "write":
                os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    finally:
        os.close(file)


def _set_only_mtime(path: bytes) -> None:
    """That counts as a modification. os.utime() sets both times, which counts as a change of attributes."""
    import ctypes  # slow to import, and most notifiers never need it

    ctypes.CDLL(None).utimensat(_AT_FDCWD, path, (ctypes.c_long * 4)(0, _UTIME_OMIT, 0, _UTIME_NOW), 0)
