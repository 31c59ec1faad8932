"""Finds each place where two chunks were adjacent in some version of a block, since a secret may span both."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE
from pgfs.model.versions import segment_of
from pgfs.store.content import slices
from pgfs.store.content.slices import HOLE
from pgfs.store.pg.database import Row

_START, _END, _FIRST = itemgetter(0), itemgetter(1), itemgetter(0)


class Part(NamedTuple):
    """A part of a chunk. Its positions are offsets in the file."""

    start: int
    end: int
    chunk: bytes
    origin: int
    """Where the chunk's first byte would lie."""


Boundary = tuple[list[Part], int]
"""The visible parts in order, and the index of one that touches the previous one. Valid until the next is yielded."""


def boundaries(
    rows: Sequence[Row], before: Sequence[Row], reach: int, bases: Mapping[int, int | None]
) -> Iterator[Boundary]:
    """The boundaries within `reach` bytes of each write. `rows` are one block's, and `before` the previous block's."""
    low = (rows[0]["block"] << BLOCK_BITS) - reach
    writes = sorted([*_writes(before, low), *_writes(rows, low)], key=_FIRST)
    versions = list(dict.fromkeys(map(_FIRST, writes)))
    parents = {segment: _last_beneath(segment, versions, bases) for segment in set(map(segment_of, versions))}
    forks: dict[int | None, list[Part]] = {parent: [] for parent in parents.values()}
    visible: list[Part] = []
    segment = None
    for version, group in groupby(writes, _FIRST):
        if segment_of(version) != segment:
            segment = segment_of(version)
            visible = list(forks[parents[segment]])
        for edge in {edge for _, part in group for edge in _overlay(visible, part, reach)}:
            index = bisect_left(visible, edge, key=_START)
            if 0 < index < len(visible) and visible[index - 1].end == edge == visible[index].start:
                yield visible, index
        if version in forks:
            forks[version] = list(visible)


def around(boundary: Boundary, reach: int) -> list[Part]:
    """The adjacent parts within `reach` bytes of a boundary."""
    visible, first = boundary
    last, edge = first, visible[first].start
    while first and visible[first - 1].end == visible[first].start > edge - reach:
        first -= 1
    while last + 1 < len(visible) and visible[last].end == visible[last + 1].start < edge + reach:
        last += 1
    near = visible[first : last + 1]
    return [p._replace(start=max(p.start, edge - reach), end=min(p.end, edge + reach)) for p in near]


def _writes(rows: Sequence[Row], low: int) -> Iterator[tuple[int, Part]]:
    """Yields (version, part) for each write, without the bytes before offset `low`."""
    for row in rows:
        base = row["block"] << BLOCK_BITS
        if row["depth"] == 0:
            yield row["version"], Part(max(base, low), base + BLOCK_SIZE, HOLE, 0)
        for version, start, length, skip, chunk in slices.unpack(row["version"], row["slices"]):
            if base + start + length > low:
                chunk = HOLE if slices.is_lost(chunk) else chunk
                yield version, Part(max(base + start, low), base + start + length, chunk, base + start - skip)


def _last_beneath(segment: int, versions: list[int], bases: Mapping[int, int | None]) -> int | None:
    """The last of the versions that is in the view of the segment's base."""
    while (base := bases.get(segment)) and (index := bisect_right(versions, base)):
        segment = segment_of(base)
        if segment_of(versions[index - 1]) == segment:
            return versions[index - 1]
    return None


def _overlay(visible: list[Part], new: Part, reach: int) -> list[int]:
    """Overlays a write on `visible`, joining parts of one chunk. Returns the result's edges within `reach` of it."""
    start, end, chunk, origin = new
    first, last = bisect_left(visible, start, key=_END), bisect_right(visible, end, key=_START)
    left, right = [], []
    for old in visible[first:last]:
        if old[2:] == new[2:]:
            start, end = min(start, old.start), max(end, old.end)
            continue
        if old.start < new.start:
            left.append(Part(old.start, min(old.end, new.start), old.chunk, old.origin))
        if old.end > new.end:
            right.append(Part(max(old.start, new.end), old.end, old.chunk, old.origin))
    if chunk == HOLE:
        visible[first:last] = left + right
        return []
    visible[first:last] = [*left, Part(start, end, chunk, origin), *right]
    return [start] * (new.start - start < reach) + [end] * (end - new.end < reach)
