"""Computes the positions in the two diagrams: the timeline's lane for each actor, and the graph of branches."""

from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from pgfs.model.branches import BranchSummary
from pgfs.model.timeline import Event, Merged

_TICKS = 5
_WIDEST_GAP = 4


class Axis:
    """Keeps the order of moments, and shortens the long waits between them. Positions are percentages."""

    def __init__(self, moments: Iterable[datetime]) -> None:
        ordered = sorted(set(moments))
        gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(ordered)]
        usual = sorted(gaps)[len(gaps) // 2] if gaps else 1
        reached = [0.0]
        for gap in gaps:
            reached.append(reached[-1] + min(max(gap / usual, 1), _WIDEST_GAP))
        self._places = {at: round(2 + 96 * x / (reached[-1] or 1), 2) for at, x in zip(ordered, reached, strict=False)}

    def __getitem__(self, moment: datetime) -> float:
        return self._places[moment]

    def ticks(self) -> list[tuple[float, datetime]]:
        """Far enough apart for their labels."""
        chosen: list[tuple[float, datetime]] = []
        for moment, x in reversed(self._places.items()):
            if not chosen or chosen[-1][0] - x >= 96 / _TICKS:
                chosen.append((x, moment))
        return chosen[::-1]


class Mark(NamedTuple):
    event: Event
    x: float
    width: float


class Lanes(NamedTuple):
    actors: list[tuple[str | None, list[Mark]]]
    ticks: list[tuple[float, datetime]]


def lanes(events: list[Event]) -> Lanes:
    axis = Axis(moment for event in events for moment in _extent(event))
    actors: dict[str | None, list[Mark]] = {}
    for event in reversed(events):
        if not event.is_automatic and (event.actor or event.first != event.last or event.kind == "burst"):
            start, end = (axis[moment] for moment in _extent(event))
            actors.setdefault(event.actor, []).append(Mark(event, start, round(end - start, 2)))
    for marks in actors.values():
        marks.sort(key=lambda mark: -mark.width)  # a step within another lies on top
    return Lanes(list(actors.items()), axis.ticks())


def _extent(event: Event) -> list[datetime]:
    return sorted([event.at, event.at if event.is_quiet else event.other_end or event.at])


class Track(NamedTuple):
    branch: BranchSummary
    row: int
    start: float
    end: float
    parent_row: int | None


class Join(NamedTuple):
    merged: Merged
    x: float
    source_row: int
    target_row: int


class Graph(NamedTuple):
    tracks: list[Track]
    joins: list[Join]
    ticks: list[tuple[float, datetime]]


def graph(branches: list[BranchSummary], merges: list[Merged]) -> Graph:
    rows = {branch.name: row for row, branch in enumerate(branches)}
    merges = [merged for merged in merges if merged.source in rows and merged.target in rows]
    ends = {b.name: max([b.changed_at, b.created_at, *(m.at for m in merges if m.source == b.name)]) for b in branches}
    for branch in branches:
        if branch.parent in ends:
            ends[branch.parent] = max(ends[branch.parent], branch.created_at)
    axis = Axis([*(branch.created_at for branch in branches), *ends.values(), *(merged.at for merged in merges)])
    return Graph(
        [Track(b, rows[b.name], axis[b.created_at], axis[ends[b.name]], rows.get(b.parent or "")) for b in branches],
        [Join(merged, axis[merged.at], rows[merged.source], rows[merged.target]) for merged in merges],
        axis.ticks(),
    )
