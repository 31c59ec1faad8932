"""Groups operations outside steps and edits into bursts. A burst is one actor's work, up to a pause or a break."""

from bisect import bisect_left
from datetime import datetime, timedelta
from typing import NamedTuple

from pgfs.history.timeline.branch_segments import LAST_IN_TALLY, BranchSegments
from pgfs.model.timeline import Event, Work
from pgfs.model.versions import View, segment_of
from pgfs.store.pg.database import Row

_PAUSE = timedelta(seconds=30)  # as in pgfs_data.count_runs
_FIRST_WINDOW, _GROWTH = 1 << 13, 16


class FoundBursts(NamedTuple):
    bursts: list[Event]
    writers: dict[int, datetime]
    """For each step that wrote in the same versions, the time of its last write there."""


async def latest(
    segments: BranchSegments, versions: View, breaks: set[int], actor: str | None, limit: int
) -> FoundBursts:
    """The newest bursts, newest first. No burst continues past a version in `breaks`, such as a savepoint.

    It reads ever larger windows until it has more than `limit`. The oldest of those may lack their beginnings.
    """
    ordered, runs, window = sorted(breaks), list[Row](), _FIRST_WINDOW
    waiting, bursts, writers = list(versions), list[Event](), dict[int, datetime]()
    while waiting and len(bursts) <= limit:
        rows = await segments.database.fetch(
            """
            select min(r.first), max(r.last), min(r.first_at), max(r.last_at) as last_at, min(r.actor),
                   sum(r.operations), sum(r.changes), sum(r.deletions), r.step
            from unnest($2::int8multirange) stretch, pgfs_data.runs($1, lower(stretch), upper(stretch) - 1, $3) r
            where r.edit is null and ($4::text is null or r.actor = $4)
            group by r.step, case when r.step is null then r.first end order by 2 desc
            """,
            segments.branch.workspace_id, _take_newest(waiting, window), tuple((cut, cut) for cut in ordered), actor,
        )  # fmt: skip
        runs += [row for row in rows if not row["step"]]
        writers = {row["step"]: row["last_at"] for row in rows if row["step"]} | writers
        bursts, window = _joined(runs, ordered), window * _GROWTH
    return FoundBursts(bursts, writers)


def _take_newest(waiting: list[tuple[int, int]], count: int) -> View:
    """Removes about `count` of the newest versions from `waiting`, in whole tallies, and returns them."""
    taken = []
    while waiting and count > 0:
        first, last = waiting.pop()
        if (start := max(first, (last - count) & ~LAST_IN_TALLY)) > first:
            waiting.append((first, start - 1))
        taken.append((start, last))
        count -= last - start + 1
    return tuple(reversed(taken))


def _joined(runs: list[Row], breaks: list[int]) -> list[Event]:
    bursts: list[Event] = []
    growing: dict[tuple[str | None, int, int], Event] = {}
    for first, last, first_at, last_at, actor, operations, changes, deletions, _ in runs:
        burst = growing.get(key := (actor, segment_of(first), bisect_left(breaks, first)))
        if not (burst and burst.other_end and burst.other_end - last_at <= _PAUSE):
            bursts.append(burst := Event("burst", last_at, actor, last=last, after=last, work=Work()))
            growing[key] = burst
        burst.first, burst.before, burst.other_end = first, first - 1, first_at
        burst.work.operations += operations
        burst.work.changes += changes
        burst.work.deletions += deletions
    return bursts
