"""A set of integers, such as byte offsets or versions, stored as sorted half-open ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator


class Ranges:
    __slots__ = ("_edges",)

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        self._edges: list[int] = []  # start, end, start, end...
        for span in sorted(spans) if spans else ():
            self.add(*span)

    def __contains__(self, position: int) -> bool:
        return bisect_right(self._edges, position) % 2 == 1

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __len__(self) -> int:
        return len(self._edges) // 2

    def add(self, start: int, end: int) -> None:
        if start < end:
            low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
            self._edges[low:high] = (start, end)[low % 2 : 2 - high % 2]

    def cut(self, end: int) -> None:
        """Remove every position from `end` on."""
        low = bisect_left(self._edges, end)
        self._edges[low:] = [end] * (low % 2)

    def gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        """The parts of start..end that are not in the set."""
        if start >= end:
            return []
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[low:high], end][low % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        """The parts of start..end that are in the set."""
        if start >= end:
            return []
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[low:high], end][1 - low % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))
