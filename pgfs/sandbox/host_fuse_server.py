"""Answers the kernel's requests for the read-only HostFilesystem."""

import os
import struct

from pgfs.sandbox import fuse_protocol
from pgfs.sandbox.host_filesystem import Entry, HostFilesystem

_CACHED_SECONDS = 1


class HostFuseServer:
    def __init__(self, host: HostFilesystem) -> None:
        self._host = host

    def serve(self, device: int) -> None:
        """Raises ENODEV when it is unmounted."""
        answers = {
            1: self._lookup, 3: self._getattr, 5: self._readlink, 14: self._open, 15: self._read,
            18: self._release, **fuse_protocol.Directories(self._host.listing).answers,
        }  # fmt: skip
        fuse_protocol.serve(device, answers, {2: self._forget, 42: self._batch_forget})

    def _lookup(self, node: int, body: bytes) -> bytes:
        number, entry = self._host.look_up(node, body.partition(b"\0")[0])
        return struct.pack("QQQQII", number, 0, _CACHED_SECONDS, _CACHED_SECONDS, 0, 0) + _packed(entry)

    def _forget(self, node: int, body: bytes) -> None:
        self._host.forget(node, *struct.unpack_from("Q", body))

    def _batch_forget(self, _node: int, body: bytes) -> None:
        for node, lookups in struct.iter_unpack("QQ", body[8:]):
            self._host.forget(node, lookups)

    def _getattr(self, node: int, _body: bytes) -> bytes:
        return struct.pack("Q8x", _CACHED_SECONDS) + _packed(self._host.attributes(node))

    def _readlink(self, node: int, _body: bytes) -> bytes:
        return self._host.target(node)

    def _open(self, node: int, _body: bytes) -> bytes:
        return struct.pack("QI4x", self._host.open(node), fuse_protocol.KEEP_CACHE)

    def _read(self, _node: int, body: bytes) -> bytes:
        descriptor, offset, size = struct.unpack_from("QQI", body)
        return os.pread(descriptor, size, offset)

    def _release(self, _node: int, body: bytes) -> bytes:
        os.close(*struct.unpack_from("Q", body))
        return b""


def _packed(entry: Entry) -> bytes:
    found, inode, owner = entry
    times = (divmod(each, 10**9) for each in (found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns))
    seconds, fractions = zip(*times, strict=True)
    return fuse_protocol.ATTRIBUTES.pack(
        inode, found.st_size, found.st_blocks, *seconds, *fractions,
        found.st_mode, found.st_nlink, *owner, found.st_rdev & 0xFFFFFFFF, found.st_blksize,
    )  # fmt: skip
