"""Writes a stored tree as a POSIX tar archive, with GNU tar's headers for holes, ACLs and extended attributes.

It does not use tarfile, which can write neither holes nor an extended attribute whose name is not UTF-8.
"""

import os
import stat
import struct
import zlib
from functools import lru_cache
from typing import IO

from pgfs.model import acls
from pgfs.model.blocks import BLOCK_BITS
from pgfs.model.clock import NANOSECONDS
from pgfs.store.content.file_content import Body
from pgfs.transfer.source_items import xattr_pairs
from pgfs.transfer.stored_tree import StoredEntry, StoredTree
from pgfs.transfer.tally import Tally
from pgfs.transfer.tar import tar_acls
from pgfs.transfer.tar.tar_reader import XATTR

_TYPES = {
    stat.S_IFREG: b"0", stat.S_IFLNK: b"2", stat.S_IFCHR: b"3", stat.S_IFBLK: b"4", stat.S_IFDIR: b"5",
    stat.S_IFIFO: b"6",
}  # fmt: skip
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s167x")
_RECORD, _NAME_BYTES = 512, 100
_CHECKSUM = slice(148, 156)


def write(tree: StoredTree, stream: IO[bytes], tally: Tally) -> None:
    for entry, body, pieces in tree.read():
        a = entry.attributes
        if stat.S_ISSOCK(a.mode):
            tally.omit("a socket, which tar cannot hold", entry.path)
            continue
        has_content = stat.S_ISREG(a.mode) and entry.first_name is None
        extents = _extents(body, a.size) if has_content else []
        size = sum(end - start for start, end in extents)
        holes = _sparse_map(extents, a.size) if has_content and size < a.size else b""
        stream.write(_headers(entry, len(holes) + size, bool(holes)) + holes)
        waiting, position, end = iter(extents), 0, 0
        for offset, piece in pieces:
            if offset >= end:
                stream.write(bytes(end - position))
                position, end = next(waiting)
            if offset > position:
                stream.write(bytes(offset - position))
            stream.write(piece)
            position = offset + len(piece)
            tally.add_bytes(len(piece))
        stream.write(bytes(end - position + -size % _RECORD))
        tally.add_entry()
    stream.write(bytes(2 * _RECORD))


def _extents(body: Body, size: int) -> list[tuple[int, int]]:
    """The (start, end) of each range that is not a hole.

    They are widened to multiples of 512 bytes, because GNU tar starts reading each range at a new record.
    """
    found: list[tuple[int, int]] = []
    for number, parts in body.items():
        for part in parts:
            start = (number << BLOCK_BITS) + part.start
            end = min(start + part.length + -(start + part.length) % _RECORD, size)
            start -= start % _RECORD
            found.append((found.pop()[0] if found and found[-1][1] >= start else start, end))
    return found


def _sparse_map(extents: list[tuple[int, int]], size: int) -> bytes:
    """The list of extents that precedes a sparse file's data, in GNU tar's sparse format 1.0."""
    if not extents or extents[-1][1] < size:
        extents = [*extents, (size, size)]
    return _padded(b"%d\n" % len(extents) + b"".join(b"%d\n%d\n" % (start, end - start) for start, end in extents))


def _headers(entry: StoredEntry, size: int, is_sparse: bool) -> bytes:
    a = entry.attributes
    name = b"." + entry.path + b"/" * stat.S_ISDIR(a.mode)
    kind, link = _TYPES[stat.S_IFMT(a.mode)], a.target or b""
    if entry.first_name is not None:
        kind, link = b"1", b"." + entry.first_name
    extended: dict[bytes, bytes] = {}
    if is_sparse:
        extended = {b"GNU.sparse.major": b"1", b"GNU.sparse.minor": b"0", b"GNU.sparse.name": name}
        extended[b"GNU.sparse.realsize"], name = b"%d" % a.size, b"./GNUSparseFile.0/%d" % entry.inode
    if len(name) > _NAME_BYTES:
        extended[b"path"] = name
    if len(link) > _NAME_BYTES:
        extended[b"linkpath"] = link
    fits = 0 <= a.mtime < 8**11
    if a.mtime_ns or not fits:
        mtime = a.mtime * NANOSECONDS + a.mtime_ns
        extended[b"mtime"] = b"-" * (mtime < 0) + b"%d.%09d" % divmod(abs(mtime), NANOSECONDS)
    mode = a.mode
    for key, value in xattr_pairs(a):
        if key in acls.NAMES:
            extended[tar_acls.HEADERS[key].encode()] = tar_acls.as_text(value)
        else:
            extended[XATTR.encode() + key.replace(b"%", b"%25").replace(b"=", b"%3D")] = value
        if key == acls.ACCESS:  # a safe mode if the ACL is not extracted; extracting it restores the real mode
            mode = acls.mode_without(mode, value)
    own = _header(name, kind, size, stat.S_IMODE(mode), (a.uid, a.gid), a.mtime * fits, link, a.rdev)
    records = b"".join([_record(key, value) for key, value in extended.items()])
    return _extension_header(len(records)) + _padded(records) + own if records else own


@lru_cache(1024)
def _extension_header(size: int) -> bytes:
    return _header(b"./PaxHeaders/0", b"x", size)


def _header(
    name: bytes,
    kind: bytes,
    size: int,
    mode: int = 0o644,
    owner: tuple[int, int] = (0, 0),
    mtime: int = 0,
    link: bytes = b"",
    rdev: int = 0,
) -> bytes:
    header = bytearray(
        _HEADER.pack(
            name, _number(mode, 8), _number(owner[0], 8), _number(owner[1], 8), _number(size, 12), _number(mtime, 12),
            b" " * 8, kind, link, b"ustar\x0000", _number(os.major(rdev), 8), _number(os.minor(rdev), 8),
        )
    )  # fmt: skip
    # The low 16 bits of an Adler-32 from 0 are the sum of up to 256 bytes, at a tenth of the cost of sum().
    total = (zlib.adler32(header[:256], 0) & 0xFFFF) + (zlib.adler32(header[256:], 0) & 0xFFFF)
    header[_CHECKSUM] = b"%06o\0 " % total
    return bytes(header)


@lru_cache(1024)
def _number(value: int, width: int) -> bytes:
    """A numeric field: octal if the value fits, and otherwise GNU tar's binary form."""
    return b"%0*o" % (width - 1, value) if value < 8 ** (width - 1) else b"\x80" + value.to_bytes(width - 1)


def _record(key: bytes, value: bytes) -> bytes:
    """A pax record. It starts with its length, which includes the digits of the length itself."""
    text = b" %s=%s\n" % (key, value)
    return b"%d%s" % (len(text) + len(str(len(text) + len(str(len(text))))), text)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _RECORD)
