"""A minimal FUSE server for the read-only HostFilesystem, with the structures of fuse(4).

Importing pyfuse3 and trio would take longer than all the rest of a sandbox's start.
"""

import errno
import itertools
import os
import struct

from pgfs.sandbox.host_filesystem import Entry, HostFilesystem

_REQUEST, _REPLY = struct.Struct("IIQQ16x"), struct.Struct("IiQ")
_ATTRIBUTES, _DIRECTORY_ENTRY = struct.Struct("QQQqqqIIIIIIIII4x"), struct.Struct("QQII")
_MINOR_VERSION = 31
_INVALIDATE_ON_MTIME, _SET_MOST_PAGES, _MOST_PAGES = 1 << 12, 1 << 22, 256
_KEEP_CACHE = 2
_CACHED_SECONDS = 1


class HostFuseServer:
    def __init__(self, host: HostFilesystem) -> None:
        self._host = host
        self._listings: dict[int, list[tuple[bytes, int, int]]] = {}
        self._handles = itertools.count(1)

    def serve(self, device: int) -> None:
        """Raises ENODEV when it is unmounted."""
        answers = {
            1: self._lookup, 3: self._getattr, 5: self._readlink, 14: self._open, 15: self._read, 17: self._statfs,
            18: self._release, 26: self._init, 27: self._opendir, 28: self._readdir, 29: self._releasedir,
        }  # fmt: skip
        notices = {2: self._forget, 42: self._batch_forget, 36: self._interrupt}
        while True:
            request = os.read(device, 1 << 16)
            (_, code, unique, node), body = _REQUEST.unpack_from(request), request[_REQUEST.size :]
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

    def _init(self, _node: int, body: bytes) -> bytes:
        _, _, readahead, offered = struct.unpack_from("IIII", body)
        flags = offered & (_INVALIDATE_ON_MTIME | _SET_MOST_PAGES)
        return struct.pack("IIIIHHIIH34x", 7, _MINOR_VERSION, readahead, flags, 0, 0, 4096, 1, _MOST_PAGES)

    def _lookup(self, node: int, body: bytes) -> bytes:
        number, entry = self._host.look_up(node, body.partition(b"\0")[0])
        return struct.pack("QQQQII", number, 0, _CACHED_SECONDS, _CACHED_SECONDS, 0, 0) + _packed(entry)

    def _forget(self, node: int, body: bytes) -> None:
        self._host.forget(node, *struct.unpack_from("Q", body))

    def _batch_forget(self, _node: int, body: bytes) -> None:
        for node, lookups in struct.iter_unpack("QQ", body[8:]):
            self._host.forget(node, lookups)

    def _interrupt(self, _node: int, _body: bytes) -> None:
        """Nothing to do: requests are answered in order, so the interrupted one has its answer already."""

    def _getattr(self, node: int, _body: bytes) -> bytes:
        return struct.pack("Q8x", _CACHED_SECONDS) + _packed(self._host.attributes(node))

    def _readlink(self, node: int, _body: bytes) -> bytes:
        return self._host.target(node)

    def _open(self, node: int, _body: bytes) -> bytes:
        return struct.pack("QI4x", self._host.open(node), _KEEP_CACHE)

    def _read(self, _node: int, body: bytes) -> bytes:
        descriptor, offset, size = struct.unpack_from("QQI", body)
        return os.pread(descriptor, size, offset)

    def _release(self, _node: int, body: bytes) -> bytes:
        os.close(*struct.unpack_from("Q", body))
        return b""

    def _statfs(self, _node: int, _body: bytes) -> bytes:
        return struct.pack("40xIII28x", 4096, 255, 4096)

    def _opendir(self, node: int, _body: bytes) -> bytes:
        self._listings[handle := next(self._handles)] = self._host.listing(node)
        return struct.pack("Q8x", handle)

    def _readdir(self, _node: int, body: bytes) -> bytes:
        handle, offset, size = struct.unpack_from("QQI", body)
        listing, reply = self._listings[handle], bytearray()
        for index in range(offset, len(listing)):
            name, inode, kind = listing[index]
            packed = _DIRECTORY_ENTRY.pack(inode, index + 1, len(name), kind >> 12) + name + bytes(-len(name) % 8)
            if len(reply) + len(packed) > size:
                break
            reply += packed
        return bytes(reply)

    def _releasedir(self, _node: int, body: bytes) -> bytes:
        del self._listings[struct.unpack_from("Q", body)[0]]
        return b""


def _packed(entry: Entry) -> bytes:
    found, inode, owner = entry
    times = (divmod(each, 10**9) for each in (found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns))
    seconds, fractions = zip(*times, strict=True)
    return _ATTRIBUTES.pack(
        inode, found.st_size, found.st_blocks, *seconds, *fractions,
        found.st_mode, found.st_nlink, *owner, found.st_rdev & 0xFFFFFFFF, found.st_blksize,
    )  # fmt: skip
