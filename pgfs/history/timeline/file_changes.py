"""Summarises what each event did to files. For a large event, only a sample of its operations is read."""

import stat
from collections import defaultdict

from pgfs.history.timeline.branch_segments import LAST_IN_TALLY, BranchSegments
from pgfs.model import databases, paths
from pgfs.model.limits import DATABASES
from pgfs.model.timeline import Event, Work
from pgfs.store.pg.database import Row

_SAMPLE = 100
_WIDE_SAMPLE, _SEARCHED_WHOLLY = 500, 2048
_BLOCKS_AN_EVENT, _BLOCKS_A_PAGE = 200, 400
"""How many blocks of 512 versions may be searched for wide samples, for one event and for one page."""
_MAKING = ("create", "mkdir", "mknod", "symlink", "link")
_SAMPLES = f"""
    select n, o.kind, o.change, o.path, o.old_path, o.mode, o.version
    from unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::text[], $6::boolean[])
         with ordinality wanted(first, last, step, actor, is_burst, n),
         lateral ((select * from pgfs_data.log_of_step_backwards($1, wanted.step)
                   where version <@ $7::int8multirange limit {_SAMPLE + 1})
                  union all
                  select * from (select * from pgfs_data.log_backwards($1, first, last)
                                 where wanted.step is null limit {_SAMPLE + 1}) recent
                  where not is_burst or recent.step is null and recent.actor is not distinct from wanted.actor) o
    order by n, o.version
"""
_WIDE_SAMPLES = f"""
    select o.kind, o.change, o.path, o.old_path, o.mode, o.version
    from (select *, row_number() over (partition by path, kind, change order by version desc) as age
          from (select block << 9 as low
                from unnest($2::int8multirange) stretch,
                     generate_series((upper(stretch) - 1) >> 9, lower(stretch) >> 9, -1) block
                where upper(stretch) - lower(stretch) < {_SEARCHED_WHOLLY}
                   or (select bool_or(t.changes > 0) from pgfs_data.tally t
                       where t.workspace = $1 and t.first between block << 9 and (block << 9) | 511) is not false
                order by 1 desc limit $5) wanted,
               lateral (select kind, change, path, old_path, mode, version
                        from pgfs_data.log_forwards($1, low, low | 511)
                        where version <@ $2 and kind <> 'write'
                          and (step = $3 or $3 is null and step is null and actor is not distinct from $4)
                        offset 0) own) o
    where age = 1 or kind not in ('close', 'flush', 'truncate', 'utimes')
    order by version desc limit {_WIDE_SAMPLE}
"""
"""A larger sample, without repeated writes to one file. It skips blocks in which the tallies show no change."""


async def describe(segments: BranchSegments, events: list[Event]) -> None:
    """Fills in the `work` of each event."""
    working = [event for event in events if event.first and event.last and (event.step or _has_parts(event))]
    if not working:
        return
    wanted = [(e.first, e.last, e.step and e.step.step, e.actor, e.kind == "burst") for e in working]
    samples = defaultdict(list)
    for row in await segments.database.fetch(
        _SAMPLES, segments.branch.workspace_id, *zip(*wanted, strict=True), segments.versions
    ):
        samples[row["n"]].append(row)
    budget = _BLOCKS_A_PAGE
    for number, event in enumerate(working, 1):
        rows = samples[number]
        if event.kind != "burst":
            changes = [row["change"] for row in rows if row["change"]]
            is_whole = len(rows) <= _SAMPLE
            event.work = (
                Work(len(rows), len(changes), changes.count("deleted")) if is_whole else await _sum(segments, event)
            )
        event.work.is_sample = len(rows) < event.work.operations
        if event.work.is_sample and budget > 0 and (event.kind == "burst" or (event.step and _is_crowded(rows))):
            rows, blocks = await _widened(segments, event, rows, min(budget, _BLOCKS_AN_EVENT))
            budget -= blocks
        event.work.paths = _net_changes(rows)
        if event.work.paths and all(paths.contains(DATABASES, path) for path in event.work.paths):
            event.work.is_sample &= bool(event.work.changes) and event.kind != "edit"


def _is_crowded(rows: list[Row]) -> bool:
    """Whether the sample is taken up by a few files that are written again and again, such as a log file."""
    return 4 * len({row["path"] for row in rows}) < len(rows)


async def _widened(segments: BranchSegments, event: Event, rows: list[Row], most_blocks: int) -> tuple[list[Row], int]:
    """Extends a sample with earlier operations, and updates `is_sample`. Also returns a bound on the blocks read."""
    assert event.first
    assert event.last
    versions = segments.between(event.first - 1, event.last)
    wide = await segments.database.fetch(
        _WIDE_SAMPLES, segments.branch.workspace_id, versions, event.step and event.step.step, event.actor, most_blocks
    )
    span = sum(last - first + 1 for first, last in versions)
    event.work.is_sample = span >= min(_SEARCHED_WHOLLY, (most_blocks - 1) << 9) or len(wide) == _WIDE_SAMPLE
    merged = {row["version"]: row for row in (*wide, *rows)}
    return [merged[version] for version in sorted(merged)], min(most_blocks, (span >> 9) + 1, event.work.changes + 1)


def _has_parts(event: Event) -> bool:
    return event.kind == "burst" or event.first != event.last


async def _sum(segments: BranchSegments, event: Event) -> Work:
    """The totals of a step or an edit, from the tallies."""
    assert event.first
    assert event.last
    row = await segments.database.row(
        """
        select coalesce(sum(operations), 0), coalesce(sum(changes), 0), coalesce(sum(deletions), 0)
        from unnest($2::int8multirange) stretch, pgfs_data.runs($1, lower(stretch), upper(stretch) - 1, '{}')
        where step = $3 or $3 is null and edit = $4
        """,
        segments.branch.workspace_id, segments.between((event.first & ~LAST_IN_TALLY) - 1, event.last | LAST_IN_TALLY),
        event.step and event.step.step, event.first,
    )  # fmt: skip
    assert row
    return Work(*row)


def _net_changes(rows: list[Row]) -> dict[str, str]:
    """Maps each path to its net change, in the order of their last changes.

    A deleted directory ends in a slash, and stands for all that it held. Temporary files are left out, and so is the
    directory of a listed file.
    """
    found: dict[str, str] = {}
    removed: set[bytes] = set()
    for row in rows:
        kind, change, path, old_path = row["kind"], row["change"], row["path"], row["old_path"]
        if paths.contains(DATABASES, path):
            found |= {databases.directory_of(name): "modified" for name in [databases.name_in(path.encode())] if name}
        elif old_path and kind == "rename":
            was = found.pop(old_path, None)
            is_new = was == "added" and change != "modified" and path not in found
            found[path] = "added" if is_new else found.get(path, "modified") if was == "added" else "renamed"
            if found[path] == "deleted":
                found[path] = "modified"
        elif change == "deleted" or kind == "rmdir":
            if found.pop(path, None) != "added":
                found[path] = "deleted"
                removed |= {paths.in_tree(path)} if kind == "rmdir" else set()
        elif kind in _MAKING:
            found[path] = "modified" if change == "modified" or found.get(path) == "deleted" else "added"
        elif path != "/" and found.get(path) != "deleted" and not (kind == "utimes" and stat.S_ISDIR(row["mode"])):
            found.setdefault(path, "added" if change == "created" else "modified")
        if path in found:
            found[path] = found.pop(path)
    gone = {raw for raw in removed if found.get(paths.spelled(raw)) == "deleted"}
    found = {p: what for p, what in found.items() if not paths.is_within(paths.split(paths.in_tree(p))[0], gone)}
    above = {path.rpartition("/")[0] for path in found}
    return {path + "/" * (paths.in_tree(path) in gone): what for path, what in found.items() if path not in above}
