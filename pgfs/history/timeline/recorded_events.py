"""Reads the events that have rows of their own: steps, savepoints, edits, rollbacks and forks."""

from datetime import datetime

from pgfs.history.journal import steps
from pgfs.history.timeline.branch_segments import BranchSegments, Era
from pgfs.model.edits import Detail
from pgfs.model.steps import Step
from pgfs.model.timeline import Event
from pgfs.model.versions import COUNTER_BITS
from pgfs.store.pg.database import Row


async def latest(
    segments: BranchSegments, era: Era, before: datetime | None, top: int, actor: str | None, limit: int
) -> list[Event]:
    """The newest `limit` events, newest first. Their `work` and `fate` are not filled in yet."""
    found = [
        *await of_steps(
            segments, await steps.started_before(segments.database, segments.branch, era.steps, before, actor, limit)
        ),
        *await _savepoints(segments, era, before, limit),
        *await _edits(segments, era, top, actor, limit),
        *await _forks(segments, era, before, limit),
        *[_start(row) for row in segments.starts if era.versions.start <= row["version"] <= top][-limit:],
    ]
    return sorted(found, key=lambda event: event.at, reverse=True)[:limit]


async def name_sources(segments: BranchSegments, events: list[Event]) -> None:
    """Names each event after the savepoint or the other branch that it took its files from."""
    taking = [event for event in events if event.source and event.kind not in ("revert", "undo", "redo")]
    if not taking:
        return
    rows = await segments.database.fetch(
        """
        select coalesce((select name from pgfs_data.savepoint
                         where workspace = $1 and branch = $2 and version = source and s.branch = $2
                         order by automatic, created_at limit 1),
                        case when s.branch <> $2 then pgfs_data.branch_name_of($1, source) end)
        from unnest($3::bigint[]) with ordinality wanted(source, n)
        left join pgfs_data.segment s on s.workspace = $1 and s.number = pgfs_data.segment_of(source) order by n
        """,
        segments.branch.workspace_id, segments.branch.id, [event.source for event in taking],
    )  # fmt: skip
    for event, (name,) in zip(taking, rows, strict=True):
        event.name = name


async def find_reversed(segments: BranchSegments, events: list[Event]) -> None:
    """Gives each undo and redo its original action, following any chain of undos and redos back to it."""
    if not (reversing := [event for event in events if event.kind in ("undo", "redo")]):
        return
    rows = await segments.database.fetch(
        """
        with recursive chain(start, version, kind, step, detail) as (
            select version, version, kind, null::bigint, detail
            from unnest($2::bigint[]) wanted, pgfs_data.log_at($1, wanted)
            union all
            select start, o.version, o.kind,
                   case when o.span is null and o.version & ((1::bigint << $3) - 1) <> 0 then o.step end, o.detail
            from chain, pgfs_data.log_at($1, (chain.detail ->> 'reverses')::bigint) o
            where chain.kind in ('undo', 'redo')
        )
        select start, coalesce(chain.step, (chain.detail ->> 'step')::bigint) as step, o.version, o.kind, o.at, o.actor,
               o.detail::text, o.source
        from chain, pgfs_data.log_at($1, chain.version) o
        where chain.kind not in ('undo', 'redo') or chain.detail ->> 'step' is not null
        """,
        segments.branch.workspace_id, [event.first for event in reversing], COUNTER_BITS,
    )  # fmt: skip
    bases = {row["version"]: row["base"] for row in segments.starts}
    originals = {
        row["start"]: Event("step", row["at"], row["actor"], taken_steps=(row["step"],))
        if row["step"]
        else _event_of(row, row["version"], None, row["source"] or bases.get(row["version"]))
        for row in rows
    }
    for event in reversing:
        event.reverses = originals.get(event.first)


async def of_steps(segments: BranchSegments, found: list[Step]) -> list[Event]:
    """An event for each step, which includes the steps nested in it."""
    rows = await segments.database.fetch(
        """
        with recursive family(root, member) as (
            select id, id from unnest($2::bigint[]) id
            union all
            select root, s.id from family, lateral (select id from pgfs_data.step
                                                    where parent = member and workspace = $1 offset 0) s
        )
        select root, member, latest.version, latest.at,
               (select version from pgfs_data.log_of_step_forwards($1, member) where version <@ $3 limit 1)
        from family left join lateral (select version, at from pgfs_data.log_of_step_backwards($1, member)
                                       where version <@ $3::int8multirange limit 1) latest on true
        """,
        segments.branch.workspace_id, [step.step for step in found], segments.versions,
    )  # fmt: skip
    events = {
        s.step: Event("step", s.started_at, s.actor, other_end=s.ended_at, is_thinned=s.files is None, step=s)
        for s in found
    }
    replaced = {row["version"]: row["replaced"] for row in segments.starts}
    for root, member, last, last_at, first in rows:
        event = events[root]
        event.nested += member != root
        if first:
            event.parts[member] = first, last
            event.first, event.last = min(first, event.first or first), max(last, event.last or last)
            event.before, event.after = replaced.get(event.first, event.first - 1), event.last
            event.is_outlived |= bool(event.other_end and last_at > event.other_end)
    return list(events.values())


async def _savepoints(segments: BranchSegments, era: Era, before: datetime | None, limit: int) -> list[Event]:
    rows = await segments.database.fetch(
        "select created_at, actor, version, name, message, automatic from pgfs_data.savepoint"
        " where workspace = $1 and branch = $2 and created_at < coalesce($3::timestamptz, 'infinity')"
        " and version >= $5 and version < $6 order by created_at desc limit $4",
        segments.branch.workspace_id, segments.branch.id, before, limit, era.versions.start, era.versions.stop,
    )  # fmt: skip
    return [
        Event("savepoint", at, actor, after=version, name=name, message=message, is_automatic=is_automatic)
        for at, actor, version, name, message, is_automatic in rows
    ]


async def _edits(segments: BranchSegments, era: Era, top: int, actor: str | None, limit: int) -> list[Event]:
    rows = await segments.database.fetch(
        """
        select version, at, kind, actor, span, source, detail::text from pgfs_data.log_edits($1)
        where version between $2 and $3 and version <@ $4::int8multirange and ($5::text is null or actor = $5)
          and (kind <> 'edit' or step is null)
        order by version desc limit $6
        """,
        segments.branch.workspace_id, max(segments.versions[0][0], era.versions.start), top, segments.versions,
        actor, limit,
    )  # fmt: skip
    return [_event_of(row, row["version"] + row["span"], row["version"] - 1, row["source"]) for row in rows]


async def _forks(segments: BranchSegments, era: Era, before: datetime | None, limit: int) -> list[Event]:
    rows = await segments.database.fetch(
        """
        select o.at, o.actor, s.base, b.name
        from pgfs_data.branch b
        join pgfs_data.segment s on s.workspace = $1 and s.number = b.id
        cross join pgfs_data.log_at($1, pgfs_data.first_version(b.id)) o
        where b.workspace = $1 and b.deleted_at is null and s.base <@ $2::int8multirange
          and o.at < coalesce($3::timestamptz, 'infinity')
        order by o.at desc limit $4
        """,
        segments.branch.workspace_id, segments.between(era.versions.start - 1, era.versions.stop - 1), before, limit,
    )  # fmt: skip
    return [Event("branch", at, actor, after=base, name=name) for at, actor, base, name in rows]


def _start(row: Row) -> Event:
    return _event_of(row, row["version"], row["replaced"], row["base"])


def _event_of(row: Row, last: int, before: int | None, source: int | None) -> Event:
    event = Event(row["kind"], row["at"], row["actor"], row["version"], last, before, last, source=source)
    if taken := Detail.decode(row["detail"]).taken:
        event.taken_steps, event.taken_actor = taken.steps, taken.actor
    return event
