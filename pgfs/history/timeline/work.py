"""What an event did to files. Of a large one, only the last operations are read."""

import stat
from collections import defaultdict

from pgfs.history.timeline.line import LAST_IN_TALLY, Line
from pgfs.model.timeline import Event, Work
from pgfs.store.database import Row

_SAMPLE = 100
_MAKING = ("create", "mkdir", "mknod", "symlink", "link")
_SAMPLES = f"""
    select n, o.kind, o.change, o.path, o.old_path, o.mode
    from unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::text[], $6::boolean[])
         with ordinality wanted(first, last, step, actor, is_burst, n),
         lateral ((select * from pgfs_data.operation
                   where step = wanted.step and workspace = $1 and version <@ $7::int8multirange
                   order by version desc limit {_SAMPLE + 1})
                  union all
                  select * from (select * from pgfs_data.operation
                                 where wanted.step is null and workspace = $1 and version between first and last
                                 order by version desc limit {_SAMPLE + 1}) recent
                  where not is_burst or recent.step is null and recent.actor is not distinct from wanted.actor) o
    order by n, o.version
"""


async def describe(line: Line, events: list[Event]) -> None:
    working = [event for event in events if event.first and event.last and (event.step or _has_parts(event))]
    if not working:
        return
    wanted = [(e.first, e.last, e.step and e.step.step, e.actor, e.kind == "burst") for e in working]
    samples = defaultdict(list)
    for row in await line.database.fetch(_SAMPLES, line.branch.workspace_id, *zip(*wanted, strict=True), line.versions):
        samples[row["n"]].append(row)
    for number, event in enumerate(working, 1):
        rows = samples[number]
        if event.kind != "burst":
            changes = [row["change"] for row in rows if row["change"]]
            is_whole = len(rows) <= _SAMPLE
            event.work = (
                Work(len(rows), len(changes), changes.count("deleted")) if is_whole else await _sum(line, event)
            )
        event.work.paths, event.work.is_sample = _outcomes(rows), len(rows) < event.work.operations


def _has_parts(event: Event) -> bool:
    return event.kind == "burst" or event.first != event.last


async def _sum(line: Line, event: Event) -> Work:
    assert event.first
    assert event.last
    row = await line.database.row(
        """
        select coalesce(sum(operations), 0), coalesce(sum(changes), 0), coalesce(sum(deletions), 0)
        from unnest($2::int8multirange) stretch, pgfs_data.runs($1, lower(stretch), upper(stretch) - 1, '{}')
        where step = $3 or $3 is null and edit = $4
        """,
        line.branch.workspace_id, line.between((event.first & ~LAST_IN_TALLY) - 1, event.last | LAST_IN_TALLY),
        event.step and event.step.step, event.first,
    )  # fmt: skip
    assert row
    return Work(*row)


def _outcomes(rows: list[Row]) -> dict[str, str]:
    """A file that came and went, as a temporary one does, is left out. So is the directory of a listed one."""
    found: dict[str, str] = {}
    for _, kind, change, path, old_path, mode in rows:
        if old_path and kind == "rename":
            was = found.pop(old_path, None)
            is_new = was == "added" and change != "modified" and path not in found
            found[path] = "added" if is_new else found.get(path, "modified") if was == "added" else "renamed"
            if found[path] == "deleted":
                found[path] = "modified"
        elif change == "deleted" or kind == "rmdir":
            if found.pop(path, None) != "added":
                found[path] = "deleted"
        elif kind in _MAKING:
            found[path] = "modified" if change == "modified" or found.get(path) == "deleted" else "added"
        elif path != "/" and found.get(path) != "deleted" and not (kind == "utimes" and stat.S_ISDIR(mode)):
            found.setdefault(path, "added" if change == "created" else "modified")
    above = {path.rpartition("/")[0] for path in found}
    return {path: outcome for path, outcome in sorted(found.items()) if path not in above}
