"""Builds a page of the timeline, and tells when a page is out of date."""

from datetime import datetime

from pgfs.errors import PgfsError
from pgfs.history.journal import decisions, steps
from pgfs.history.timeline import bursts, file_changes, in_effect, recorded_events
from pgfs.history.timeline.branch_segments import TICK, BranchSegments, Era
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.databases import SERVER_ACTOR
from pgfs.model.limits import DATABASES
from pgfs.model.steps import Step
from pgfs.model.timeline import Event, Pulse, Timeline
from pgfs.store.pg.database import Database

_QUIET_PER_EVENT = 6
"""Quiet events are shown folded, so a page may hold this many times its size in events."""


async def page(
    database: Database, branch: Branch, before: datetime | None, actor: str | None, size: int, era: int | None = None
) -> Timeline:
    """A page with about `size` events that are not quiet. A burst that spans two pages is shown in part on each.

    If the clock was set back, `before` may be a time in several eras. `era` chooses one; the default is the last.
    """
    segments, events = await BranchSegments.read(database, branch), list[Event]()
    shown = [n for n, each in enumerate(segments.eras) if before is None or each.first_at < before]
    number = max(shown, default=0) if era is None else min(max(era, 0), len(segments.eras) - 1)
    while True:
        room = max(size - sum(not event.is_quiet for event in events), 1)
        found, cutoff, earlier = await _latest(segments, segments.eras[number], before, actor, room)
        events += found
        if cutoff or number == 0:
            break
        number, before = number - 1, None
    await file_changes.describe(segments, [*events, *earlier])
    events = [event for event in events if not _is_housekeeping(event)]
    await in_effect.set_fates(segments, [*events, *earlier])
    await recorded_events.find_reversed(segments, events)
    await recorded_events.name_sources(segments, [*events, *(event.reverses for event in events if event.reverses)])
    return Timeline(
        events, cutoff, segments.began_at, segments.versions[-1][1], earlier, number if len(segments.eras) > 1 else None
    )


def _is_housekeeping(event: Event) -> bool:
    in_databases = (paths.contains(DATABASES, path) for path in event.work.paths or "/")
    return event.kind == "burst" and event.actor == SERVER_ACTOR and all(in_databases)


async def of_step(database: Database, branch: Branch, step: Step) -> Event:
    segments = await BranchSegments.read(database, branch)
    await in_effect.set_fates(segments, events := await recorded_events.of_steps(segments, [step]))
    return events[0]


async def pulse(database: Database, branch: Branch) -> Pulse:
    """The branch's head, a fingerprint that changes when a page may have changed, and how many questions wait."""
    query = """
        select b.head, md5(concat_ws(' ', w.next_step, w.next_entry, w.collected_at,
            (select array_agg(head order by id) from pgfs_data.branch where workspace = $1 and deleted_at is null),
            (select array_agg(id || status order by id) from pgfs_data.step
             where branch = $2 and workspace = $1 and ended_at is null),
            (select (count(*), max(created_at)) from pgfs_data.savepoint where workspace = $1 and branch = $2),
            (select max(id) from pgfs_data.seal where workspace = $1)))
        from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = $1 and b.id = $2 where w.id = $1
    """
    if not (row := await database.row(query, branch.workspace_id, branch.id)):
        raise PgfsError(f"{branch} no longer exists.", "pgfs workspaces")
    waiting = [each.id for each in await decisions.waiting(database, branch.workspace_id)]
    return Pulse(row[0], f"{row[1]}-{sum(waiting)}", len(waiting))


async def _latest(
    segments: BranchSegments, era: Era, before: datetime | None, actor: str | None, size: int
) -> tuple[list[Event], datetime | None, list[Event]]:
    """An era's newest events, the time before which there are more, and the earlier steps that wrote among them."""
    top, most = await segments.last_before(era, before), size * _QUIET_PER_EVENT
    found = await recorded_events.latest(segments, era, before, top, actor, most + 1)
    loud = [event for event in found if not event.is_quiet]
    cutoff = max(filter(None, (_cutoff(found, most), _cutoff(loud, size))), default=None)
    others, writers = await _bursts(segments, era, found, cutoff, top, actor, size)
    if higher := _cutoff(sorted([*loud, *others], key=lambda event: event.at, reverse=True), size):
        if higher != cutoff and any((burst.other_end or burst.at) < higher for burst in others):
            others, writers = await _bursts(segments, era, found, higher, top, actor, size + 1)
        cutoff = max(higher, cutoff or higher)
    events = [event for event in (*found, *others) if cutoff is None or event.at >= cutoff]
    events.sort(key=lambda event: event.at, reverse=True)
    shown, earlier = {event.step.step for event in events if event.step}, []
    if cutoff and events and (rest := [n for n, at in writers.items() if at >= events[-1].at and n not in shown]):
        earlier = await recorded_events.of_steps(
            segments, await steps.among(segments.database, segments.branch, rest, cutoff, size)
        )
    return events, cutoff, earlier


def _cutoff(events: list[Event], count: int) -> datetime | None:
    """The earliest time on a page that ends after `count` events, or None if all fit. Simultaneous events stay
    together.
    """
    return min(events[count].at + TICK, events[0].at) if len(events) > count else None


async def _bursts(
    segments: BranchSegments,
    era: Era,
    found: list[Event],
    cutoff: datetime | None,
    top: int,
    actor: str | None,
    limit: int,
) -> bursts.FoundBursts:
    breaks = {last for _, last in segments.view[:-1]}
    breaks |= {event.after for event in found if event.after and not (event.step or event.is_automatic)}
    bottom = await segments.last_before(era, cutoff or era.first_at)
    return await bursts.latest(segments, segments.between(bottom, top), breaks, actor, limit)
