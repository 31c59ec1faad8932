"""Checks that the trees are still as a person previewed them. Log files may have grown in the meantime."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from pgfs.errors import StaleError
from pgfs.history.databases import timeline
from pgfs.history.trees.diff import Change, Comparison
from pgfs.model import paths, previews
from pgfs.model.blocks import block_count
from pgfs.model.previews import Reviewed
from pgfs.model.versions import missing_from, segment_of
from pgfs.store.content import keyring
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

_LATELY, _MOST_WRITES, _MOST_LOGS = timedelta(minutes=1), 50_000, 50


async def active_logs(
    database: Database, workspace: int, versions: Collection[int], held_open: Collection[str]
) -> tuple[str, ...]:
    """The logs that are held open, and files named like logs that were written lately on these versions' branches."""
    rows = await database.fetch(
        """
        select path from (select * from pgfs_data.log_since($1, $3)
                          where at < $3 + interval '1 day' and kind = 'write'
                          order by at desc limit $4) recent
        where pgfs_data.segment_of(version) in (
            select s.number from pgfs_data.segment s join pgfs_data.segment given using (workspace, branch)
            where workspace = $1 and given.number = any($2::integer[]))
        group by 1 order by max(at) desc
        """,
        workspace, [segment_of(each) for each in versions], datetime.now(UTC) - _LATELY, _MOST_WRITES,
    )  # fmt: skip
    logs = dict.fromkeys([*(path for (path,) in rows if paths.looks_like_log(path)), *held_open])
    return tuple(sorted(list(logs)[:_MOST_LOGS]))


async def changed_since(database: Database, workspace: int, seen: Reviewed, head: int, source: int | None) -> list[str]:
    """The paths that have changed since the preview, in the branch's tree or in the source's."""
    trees, found = Trees(database, workspace), set[str]()
    for old, new in ((seen.head, head), (seen.source, source)):
        if old and new and old != new:
            comparison = Comparison(database, workspace, await trees.view(old), await trees.view(new))
            for change in await comparison.changes():
                path = change.difference.path
                if not (seen.is_waived(path) or (path in seen.logs and await _has_only_grown(comparison, change))):
                    found.add(path)
    if seen.head != head:
        changed = await timeline.differences(database, workspace, await trees.view(seen.head), await trees.view(head))
        found.update(each.path for each in changed if not seen.is_waived(each.path))
    return sorted(found)


async def past_housekeeping(
    database: Database, workspace: int, expect: str | None, head: int, source: int | None
) -> str | None:
    """`expect` for the present versions, if only the housekeeping of a database has moved the trees since."""
    if expect is None:
        return None
    versions, mark, allowed = expect.partition("?")
    seen, present = [int(each[1:]) for each in versions.strip().split(":")], list(filter(None, (head, source)))
    if len(seen) == len(present) and all(
        [await timeline.is_housekeeping(database, workspace, *pair) for pair in zip(seen, present, strict=True)]
    ):
        return previews.seen(head, source) + mark + allowed
    return expect


async def require_current(
    database: Database, workspace: int, expect: str | None, head: int, source: int | None = None
) -> None:
    """Raises if any path has changed since the preview. Both versions must be committed."""
    if not (seen := previews.reviewed(expect)):
        previews.require_current(await past_housekeeping(database, workspace, expect, head, source), head, source)
    elif changed := await changed_since(database, workspace, seen, head, source):
        raise StaleError(f"{changed[0]} has changed since the preview, so nothing was changed.", "look again")


async def _has_only_grown(comparison: Comparison, change: Change) -> bool:
    database, workspace, (_, old, new) = comparison.database, comparison.workspace, change
    if not (old and new):
        return bool(new and new.is_regular)
    if old.inode != new.inode or missing_from(old.view, new.view):
        return False
    each_write_extends = await database.value(
        """
        select bool_and(kind in ('close', 'flush') or kind = 'write' and size > earlier)
        from (select kind, size, lag(size, 1, $4::bigint) over (order by version) as earlier
              from pgfs_data.log_in($1, $2) o where inode = $3 and kind <> 'utimes') own
        """,
        workspace, missing_from(new.view, old.view), new.inode, old.size,
    )  # fmt: skip
    if not (each_write_extends and old.size and await keyring.if_unlocked(database, workspace)):
        return bool(each_write_extends)
    # The log has no offsets, so a write that grew the file may also have overwritten up to a block before its end.
    numbers, trees = range(block_count(old.size))[-2:], Trees(database, workspace)
    before, after = [await trees.blocks(f.view, f.inode, f.attributes.generation, list(numbers)) for f in (old, new)]
    return all(after[n].data.startswith(before[n].data) for n in numbers)
