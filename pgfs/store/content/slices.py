"""Slices, and their packed form in `block_version.slices`. A slice maps a range of a block to a range of a chunk."""

import struct
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from pgfs.errors import ThinnedError
from pgfs.util.ranges import Ranges

HOLE = bytes(32)
"""A slice with this in place of a chunk's hash reads as zeros."""
_LOST = b"\xff" * 16
_PACKED = struct.Struct(">IIII32s")
PACKED_BYTES = _PACKED.size


class Slice(NamedTuple):
    version: int
    start: int
    """The offset in the block."""
    length: int
    skip: int
    """The offset in the chunk."""
    chunk: bytes


def lost(chunk: bytes) -> bytes:
    """The marker that replaces a chunk's hash when gc thins a file's content but keeps the file.

    It includes half of the hash, so thinned files can still be compared.
    """
    return chunk if is_lost(chunk) else _LOST + chunk[: len(_LOST)]


def is_lost(chunk: bytes) -> bool:
    return chunk.startswith(_LOST)


def thinned(path: str, hint: str = "pgfs retention shows the rules") -> ThinnedError:
    """The error for reading a file whose content gc has thinned."""
    return ThinnedError(f"gc has thinned the content that {path} had then, by a rule for its path.", hint)


def pack(slices: list[Slice], row_version: int | None = None) -> bytes:
    first = row_version or slices[0].version
    return b"".join([_PACKED.pack(version - first, *rest) for version, *rest in slices])


def pack_as_one(slices: list[Slice]) -> bytes:
    """Like pack(), but gives every slice the version of its row."""
    return b"".join([_PACKED.pack(0, *part[1:]) for part in slices])


def unpack(row_version: int, packed: bytes) -> list[Slice]:
    return [Slice(row_version + after, *rest) for after, *rest in _PACKED.iter_unpack(packed)]


def visible(oldest_first: list[Slice]) -> list[Slice]:
    """The parts of the slices that no newer slice covers, in order of position and without holes."""
    if len(oldest_first) == 1:
        return oldest_first * (oldest_first[0].chunk != HOLE)
    if all(a.start + a.length <= b.start for a, b in pairwise(oldest_first)):
        return _joined([part for part in oldest_first if part.chunk != HOLE])
    covered, parts = Ranges(), []
    for version, start, length, skip, chunk in reversed(oldest_first):
        if chunk != HOLE:
            for low, high in covered.gaps(start, start + length):
                parts.append(Slice(version, low, high - low, skip + low - start, chunk))
        covered.add(start, start + length)
    return _joined(sorted(parts, key=lambda part: part.start))


def _joined(parts: Iterable[Slice]) -> list[Slice]:
    """Merges neighbouring slices that are also neighbours in the same chunk."""
    joined: list[Slice] = []
    for part in parts:
        if (
            joined
            and (last := joined[-1]).chunk == part.chunk
            and (part.start - last.start == part.skip - last.skip == last.length)
        ):
            joined[-1] = Slice(last.version, last.start, last.length + part.length, last.skip, last.chunk)
        else:
            joined.append(part)
    return joined
