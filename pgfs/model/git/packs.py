"""The parts of git's packs that are needed to find an object and to read a commit. See gitformat-pack(5)."""

import re
from bisect import bisect_left
from typing import NamedTuple

from pgfs.model.git.git_index import offset_at

_IDS_AT = 8 + 256 * 4
_OFFSET_DELTA, _ID_DELTA = 6, 7


class PackIndex:
    """An .idx file of version 2. Any other counts as empty."""

    def __init__(self, data: bytes, hash_size: int) -> None:
        count = int.from_bytes(data[_IDS_AT - 4 : _IDS_AT]) if data.startswith(b"\xfftOc\0\0\0\2") else 0
        self._data, self._size = data, hash_size
        self._starts = range(_IDS_AT, min(_IDS_AT + count * hash_size, len(data)), hash_size)

    def ids(self) -> list[bytes]:
        return list(map(self._id_at, self._starts))

    def offset_of(self, wanted: bytes) -> int | None:
        count, position = len(self._starts), bisect_left(self._starts, wanted, key=self._id_at)
        if position == count or self._id_at(self._starts[position]) != wanted:
            return None
        table = self._starts.stop + 4 * count  # after the checksums
        offset = int.from_bytes(self._data[table + 4 * position :][:4])
        if offset >> 31:
            offset = int.from_bytes(self._data[table + 4 * count + 8 * (offset & 0x7FFFFFFF) :][:8])
        return offset

    def _id_at(self, start: int) -> bytes:
        return self._data[start : start + self._size]


class Packed(NamedTuple):
    base: int | bytes | None
    """For a delta, the offset or the id of the object that it applies to."""
    compressed: bytes


def object_at(data: bytes, offset: int, hash_size: int) -> Packed:
    """`data` is a stretch of a pack that starts at this offset."""
    kind, at = data[0] >> 4 & 7, _after_number(data, 0)
    if kind == _OFFSET_DELTA:
        back, at = offset_at(data, at)
        return Packed(offset - back, data[at:])
    return Packed(data[at : at + hash_size], data[at + hash_size :]) if kind == _ID_DELTA else Packed(None, data[at:])


def patched(base: bytes, delta: bytes) -> bytes:
    parts, at = [], _after_number(delta, _after_number(delta, 0))
    while at < len(delta):
        code, at = delta[at], at + 1
        if code & 0x80:
            present = [bit for bit in range(7) if code >> bit & 1]
            length, start = divmod(sum(delta[at + n] << 8 * bit for n, bit in enumerate(present)), 1 << 32)
            parts.append(base[start : start + (length or 0x10000)])
            at += len(present)
        else:
            parts.append(delta[at : at + code])
            at += code
    return b"".join(parts)


def parents_and_time(commit: bytes) -> tuple[list[bytes], int]:
    header = commit.partition(b"\n\n")[0]
    time = re.search(rb"^committer .*> (\d+) ", header, re.MULTILINE)
    return re.findall(rb"^parent ([0-9a-f]+)$", header, re.MULTILINE), int(time[1]) if time else 0


def _after_number(data: bytes, at: int) -> int:
    while data[at] & 0x80:
        at += 1
    return at + 1
