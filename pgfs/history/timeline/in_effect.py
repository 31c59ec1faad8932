"""Works out each event's fate: whether it is still in effect, or was rolled back, reverted or undone."""

from typing import NamedTuple

from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.timeline.branch_segments import BranchSegments
from pgfs.model.edits import Detail, RevertedWork
from pgfs.model.timeline import Event, Fate
from pgfs.model.versions import View, missing_from
from pgfs.store.trees import Trees
from pgfs.util.ranges import Ranges


class _FateRange(NamedTuple):
    """A range of versions in which all the work of one step, or of one burst, has the same fate."""

    fate: Fate
    first: int
    last: int
    step: int | None
    actor: str | None


class _Reversals(NamedTuple):
    """The net result of the branch's rollbacks, reverts, undos and redos."""

    in_view: Ranges
    in_effect: Ranges
    """The view, as it would be if the rollbacks that an edit has undone had not been made."""
    undone: set[int]
    """The first version of each action that is undone."""
    reverts: list[RevertedWork]
    """The reverts that are still in effect."""


async def set_fates(segments: BranchSegments, events: list[Event]) -> None:
    """Sets each event's `fate`, and clears its `before` and `after` where gc has thinned those trees."""
    if not (versions := [version for event in events for version in (event.first, event.after) if version]):
        return
    reversals, thinned = await _reversals(segments, min(versions)), await segments.thinned(min(versions) - 1)
    parts = [_parts(event, reversals) for event in events]
    used = await _with_changes(segments, [each for event in parts for part in event if len(part) > 1 for each in part])
    for event, its_parts in zip(events, parts, strict=True):
        if event.first and event.last:
            ranges = [each for part in its_parts for each in [s for s in part if s in used] or part[:1]]
            event.fate = _combined({each.fate for each in ranges}) if ranges else _of_edit(event, reversals)
            event.is_thinned |= event.first != event.last and bool(thinned.within(event.first, event.last + 1))
        if event.before and event.before in thinned:
            event.before, event.is_thinned = None, True
        if event.after and event.after in thinned:
            event.after, event.is_thinned = None, True


async def _reversals(segments: BranchSegments, since: int) -> _Reversals:
    """Goes from the newest back, since a reversal counts only if no later one has cancelled it."""
    edits = await segments.database.fetch(
        """
        select version, actor, detail::text from pgfs_data.log_edits($1)
        where version >= $2 and version <@ $3::int8multirange and kind in ('revert', 'undo', 'redo')
        """,
        segments.branch.workspace_id, since, segments.versions,
    )  # fmt: skip
    found = _Reversals(_ranges(segments.view), _ranges(segments.view), set(), [])
    replaced = {row["version"]: row["replaced"] for row in segments.starts[1:]}
    for row in sorted([*edits, *segments.starts], key=lambda row: row["version"], reverse=True):
        version = row["version"]
        if not row["detail"] or version not in found.in_effect or version in found.undone:
            continue
        if version not in replaced and _reverts_of(version, row["actor"], found):
            continue
        detail = Detail.decode(row["detail"])
        if detail.taken:
            found.reverts.append(detail.taken)
        elif detail.reverses:
            found.undone.add(detail.reverses)
            if detail.reverses in replaced and version not in replaced and detail.reverses >= since:
                trees = Trees(segments.database, segments.branch.workspace_id)
                was, became = await trees.view(replaced[detail.reverses]), await trees.view(detail.reverses)
                lost = _ranges(missing_from(became, was))
                kept = [gap for span in found.in_effect for gap in lost.gaps(*span)]
                found = found._replace(in_effect=Ranges([*kept, *_ranges(missing_from(was, became))]))
    return found


def _ranges(view: View) -> Ranges:
    return Ranges((first, last + 1) for first, last in view)


def _reverts_of(edit: int, actor: str | None, reversals: _Reversals) -> list[RevertedWork]:
    return [
        taken
        for taken in reversals.reverts
        if edit in taken.merges or (taken.names(None, actor) and taken.first <= edit <= taken.last)
    ]


def _of_edit(event: Event, reversals: _Reversals) -> Fate:
    assert event.first
    if event.first in reversals.undone:
        return "undone"
    return _at(event.first, _reverts_of(event.first, event.actor, reversals) * (event.first != event.last), reversals)


def _at(version: int, reverts: list[RevertedWork], reversals: _Reversals) -> Fate:
    if version not in reversals.in_effect:
        return "rolled back"
    if version not in reversals.in_view:
        return "brought back"
    if reverts:
        return "reverted" if any(taken.is_whole for taken in reverts) else "partly reverted"
    return "standing"


def _parts(event: Event, reversals: _Reversals) -> list[list[_FateRange]]:
    """The ranges of a burst, or of a step and of each step nested in it."""
    if event.kind == "burst" and event.first and event.last:
        return [_fate_ranges(event.first, event.last, None, event.actor, reversals)]
    return [_fate_ranges(first, last, step, event.actor, reversals) for step, (first, last) in event.parts.items()]


def _fate_ranges(first: int, last: int, step: int | None, actor: str | None, reversals: _Reversals) -> list[_FateRange]:
    reverts = [taken for taken in reversals.reverts if taken.names(step, actor)]
    spans = [*reversals.in_view.within(first, last + 1), *reversals.in_effect.within(first, last + 1)]
    spans += [(taken.first, taken.last + 1) for taken in reverts]
    starts = sorted({first, *(edge for span in spans for edge in span if first < edge <= last)})
    return [
        _FateRange(
            _at(start, [t for t in reverts if t.first <= start <= t.last], reversals), start, end - 1, step, actor
        )
        for start, end in zip(starts, [*starts[1:], last + 1], strict=True)
    ]


async def _with_changes(segments: BranchSegments, ranges: list[_FateRange]) -> set[_FateRange]:
    """The ranges in which the step or the burst changed the tree."""
    if not ranges:
        return set()
    rows = await segments.database.fetch(
        f"""
        select n from unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::text[])
                      with ordinality wanted(first, last, step, actor, n),
             lateral ((select from pgfs_data.log_of_step_forwards($1, wanted.step) o
                       where version between first and last and version <@ $6::int8multirange and {CHANGES_TREE}
                       limit 1)
                      union all
                      (select from pgfs_data.log_forwards($1, first, last) o
                       where wanted.step is null and o.step is null and o.actor is not distinct from wanted.actor
                         and {CHANGES_TREE} limit 1)) found
        """,
        segments.branch.workspace_id, *list(zip(*ranges, strict=True))[1:], segments.versions,
    )  # fmt: skip
    return {ranges[n - 1] for (n,) in rows}


def _combined(fates: set[Fate]) -> Fate:
    if len(fates) == 1:
        return next(iter(fates))
    if fates == {"rolled back", "reverted"}:
        return "reverted"
    if fates & {"reverted", "partly reverted"}:
        return "partly reverted"
    return "partly rolled back" if "rolled back" in fates else "standing"
