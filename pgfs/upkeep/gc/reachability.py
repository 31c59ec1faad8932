"""Tells which of the kept trees contain a version.

Versions form a tree, through the bases of segments. A depth-first walk numbers the kept versions, and those numbers are
their *ranks*. The kept descendants of any version then have consecutive ranks.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pgfs.model.versions import first_version, segment_of
from pgfs.util.ranges import Ranges

Span = tuple[int, int]
"""From a start, up to but not including an end."""


class Reachability:
    def __init__(self, bases: Mapping[int, int | None], kept: Ranges) -> None:
        """`bases` maps each segment to its base."""
        self._kept = kept
        children: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for segment, base in bases.items():
            children[segment_of(base or 0)].append((base or 0, segment))
        self._ends: dict[int, int] = {}
        pieces: list[tuple[int, int, int]] = []
        rank = 0
        walks = [self._walk(segment, children) for _, segment in children[0]]
        while walks:
            match next(walks[-1], None):
                case None:
                    walks.pop()
                case ("child", segment, _):
                    walks.append(self._walk(segment, children))
                case ("end", segment, _):
                    self._ends[segment] = rank
                case (_, start, end):
                    pieces.append((start, 0, rank))
                    for low, high in kept.within(start, end):
                        pieces.append((low, high - low, rank))
                        rank += high - low
        self._pieces = sorted(pieces)
        """(first version, how many are kept from there on, the rank of the first of those)."""
        self._starts = [piece[0] for piece in self._pieces]
        self._by_rank = sorted((rank, count, first) for first, count, rank in pieces if count)

    @staticmethod
    def _walk(segment: int, children: Mapping[int, list[tuple[int, int]]]) -> Iterator[tuple[str, int, int]]:
        start = first_version(segment)
        for base, child in sorted(children.get(segment, ())):
            if start <= base:
                yield "versions", start, base + 1
                start = base + 1
            yield "child", child, 0
        yield "versions", start, first_version(segment + 1)
        yield "end", segment, 0

    def knows(self, version: int) -> bool:
        """False if the version's segment began after the plan was made."""
        return segment_of(version) in self._ends

    def is_kept(self, version: int) -> bool:
        return version in self._kept or not self.knows(version)

    def span(self, version: int) -> Span:
        """The ranks of the kept trees that have the version in their views."""
        if not self.knows(version):
            return 0, 0
        first, count, rank = self._pieces[bisect_right(self._starts, version) - 1]
        return rank + min(version - first, count), self._ends[segment_of(version)]

    def newest_in(self, versions: list[int]) -> list[list[Span]]:
        """Given the sorted versions of one key's rows, the ranks of the trees in which each row is the newest."""
        covered, found = Ranges(), []
        for version in reversed(versions):
            span = self.span(version)
            found.append(covered.gaps(*span))
            covered.add(*span)
        return found[::-1]

    def ranks(self, versions: Iterable[Span]) -> Ranges:
        found = Ranges()
        for start, end in versions:
            index = max(bisect_right(self._starts, start) - 1, 0)
            while index < len(self._pieces) and self._starts[index] < end:
                first, count, rank = self._pieces[index]
                found.add(rank + max(start - first, 0), rank + min(end - first, count))
                index += 1
        return found

    def versions(self, ranks: Iterable[Span]) -> Ranges:
        found = Ranges()
        for start, end in ranks:
            index = max(bisect_right(self._by_rank, (start + 1,)) - 1, 0)
            while index < len(self._by_rank) and self._by_rank[index][0] < end:
                rank, count, first = self._by_rank[index]
                found.add(first + max(start - rank, 0), first + min(end - rank, count))
                index += 1
        return found
