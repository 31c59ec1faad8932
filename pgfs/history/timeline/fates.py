"""Which events are still in effect."""

from pgfs.history.timeline.line import Line
from pgfs.model.edits import Detail, Taken
from pgfs.model.ranges import Ranges
from pgfs.model.timeline import Event, Fate


async def judge(line: Line, events: list[Event]) -> None:
    if not (versions := [version for event in events for version in (event.first, event.after) if version]):
        return
    in_view = Ranges((first, last + 1) for first, last in line.view)
    undone, reverts = await _reversals(line, min(versions), in_view)
    thinned = await line.thinned(min(versions) - 1)
    for event in events:
        if event.first and event.last:
            event.fate = "undone" if event.first in undone else _fate(event, event.first, event.last, in_view, reverts)
            event.is_thinned |= event.first != event.last and bool(thinned.within(event.first, event.last + 1))
        if event.before and event.before in thinned:
            event.before, event.is_thinned = None, True
        if event.after and event.after in thinned:
            event.after, event.is_thinned = None, True


async def _reversals(line: Line, since: int, in_view: Ranges) -> tuple[set[int], list[Taken]]:
    """The edits and rollbacks that were undone, and what the reverts that still stand took back."""
    edits = await line.database.fetch(
        """
        select version, detail::text from pgfs_data.operation
        where workspace = $1 and pgfs_data.starts_edit(span) and version >= $2 and version <@ $3::int8multirange
          and kind in ('revert', 'undo', 'redo')
        """,
        line.branch.workspace_id, since, line.versions,
    )  # fmt: skip
    undone: set[int] = set()
    reverts: list[Taken] = []
    for row in sorted([*edits, *line.starts], key=lambda row: row["version"], reverse=True):
        if row["detail"] and row["version"] in in_view and row["version"] not in undone:
            detail = Detail.decode(row["detail"])
            if detail.taken:
                reverts.append(detail.taken)
            elif detail.reverses:
                undone.add(detail.reverses)
    return undone, reverts


def _fate(event: Event, first: int, last: int, in_view: Ranges, reverts: list[Taken]) -> Fate:
    if first not in in_view or last not in in_view:
        return "partly rolled back" if first in in_view or last in in_view else "rolled back"
    if event.kind not in ("step", "burst"):
        return "standing"
    for taken in reverts:
        is_its = event.step.step in taken.steps if event.step and taken.steps else event.actor == taken.actor
        if is_its and (event.step or not taken.steps) and taken.first <= last and first <= taken.last:
            return "reverted" if taken.is_whole else "partly reverted"
    return "standing"
