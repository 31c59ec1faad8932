"""A minimal FUSE server, with the structures of fuse(4).

pyfuse3 allows only one mount in a process, and importing it takes longer than all the rest of a sandbox's start.
"""

import errno
import itertools
import os
import struct
from collections.abc import Callable, Mapping, Sequence

ATTRIBUTES = struct.Struct("QQQqqqIIIIIIIII4x")
KEEP_CACHE = 2
Listing = Sequence[tuple[bytes, int, int]]

_REQUEST, _REPLY, _DIRECTORY_ENTRY = struct.Struct("IIQQ16x"), struct.Struct("IiQ"), struct.Struct("QQII")
_MINOR_VERSION = 31
_BIG_WRITES, _INVALIDATE_ON_MTIME, _SET_MOST_PAGES, _MOST_PAGES = 1 << 5, 1 << 12, 1 << 22, 256
_LONGEST_WRITE = 1 << 15
_STATFS, _INIT, _OPENDIR, _READDIR, _RELEASEDIR = 17, 26, 27, 28, 29
_UNANSWERED = (2, 36, 42)  # forget, interrupt, batch forget. Answers come in order, so an interrupt is always too late.


def serve(
    device: int,
    answers: Mapping[int, Callable[[int, bytes], bytes]],
    notices: Mapping[int, Callable[[int, bytes], None]],
) -> None:
    """Calls the function for each request's code with its node and its body. Raises ENODEV when it is unmounted."""
    answers = {_INIT: _init, _STATFS: _statfs, **answers}
    while True:
        request = os.read(device, 2 * _LONGEST_WRITE)
        (_, code, unique, node), body = _REQUEST.unpack_from(request), request[_REQUEST.size :]
        if code in _UNANSWERED:
            if code in notices:
                notices[code](node, body)
            continue
        try:
            failure, reply = (0, answers[code](node, body)) if code in answers else (errno.ENOSYS, b"")
        except OSError as error:
            failure, reply = error.errno or errno.EIO, b""
        try:  # noqa: SIM105  # contextlib is slow to import
            os.writev(device, [_REPLY.pack(_REPLY.size + len(reply), -failure, unique), reply])
        except FileNotFoundError:  # its caller was killed
            pass


class Directories:
    """Answers opendir, readdir and releasedir. `listing` gives a node's names, inode numbers and file types."""

    def __init__(self, listing: Callable[[int], Listing]) -> None:
        self._listing, self._handles = listing, itertools.count(1)
        self._opened: dict[int, Listing] = {}
        self.answers: dict[int, Callable[[int, bytes], bytes]] = {
            _OPENDIR: self._open, _READDIR: self._read, _RELEASEDIR: self._release
        }  # fmt: skip

    def _open(self, node: int, _body: bytes) -> bytes:
        self._opened[handle := next(self._handles)] = self._listing(node)
        return struct.pack("Q8x", handle)

    def _read(self, _node: int, body: bytes) -> bytes:
        handle, offset, size = struct.unpack_from("QQI", body)
        listing, reply = self._opened[handle], bytearray()
        for index in range(offset, len(listing)):
            name, inode, kind = listing[index]
            packed = _DIRECTORY_ENTRY.pack(inode, index + 1, len(name), kind >> 12) + name + bytes(-len(name) % 8)
            if len(reply) + len(packed) > size:
                break
            reply += packed
        return bytes(reply)

    def _release(self, _node: int, body: bytes) -> bytes:
        del self._opened[struct.unpack_from("Q", body)[0]]
        return b""


def _init(_node: int, body: bytes) -> bytes:
    _, _, readahead, offered = struct.unpack_from("IIII", body)
    flags = offered & (_BIG_WRITES | _INVALIDATE_ON_MTIME | _SET_MOST_PAGES)
    return struct.pack("IIIIHHIIH34x", 7, _MINOR_VERSION, readahead, flags, 0, 0, _LONGEST_WRITE, 1, _MOST_PAGES)


def _statfs(_node: int, _body: bytes) -> bytes:
    return struct.pack("40xIII28x", 4096, 255, 4096)
