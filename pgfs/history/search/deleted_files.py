"""`pgfs log --deleted`: lists removed files and directories, each with a version that still has it."""

import stat
from collections.abc import AsyncIterator
from itertools import groupby

from msgspec.structs import replace

from pgfs.history.search import log_selection
from pgfs.history.search.log_selection import LogSelection
from pgfs.history.trees.tree_reader import kind_of
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.history import Removal
from pgfs.model.versions import first_version, segment_of, spell
from pgfs.store.pg.database import Database, Row

_REMOVING_KINDS = ("unlink", "rmdir", "rename", "rollback", "undo", "redo")

# $1 workspace, $2 branch, $3 the versions to look at, $4 what a path may start with, $5 the kinds if any.
_COLUMNS = """
    o.version, o.at, o.actor, o.process, o.pid, pgfs_data.branch_name_of($1, o.version) as branch,
    o.version <@ (select view from present) as in_effect,
    pgfs_data.find($1, gone.path, (select view from present)) is not null as exists,
    gone.path, gone.ref, gone.mode, gone.size
"""
_PRESENT = """
    with present as materialized (
        select pgfs_data.view_of($1, head) as view from pgfs_data.branch where workspace = $1 and id = $2
    )
"""
# rm -r empties a directory before it removes it, so find the version before that process began emptying it.
_BEFORE_EMPTYING = """
    with inside as (
        select version, kind in ('unlink', 'rmdir') and pid = o.pid and path <> o.path as is_emptying
        from pgfs_data.log_under($1, o.path)
        where version < o.version and kind <> 'flush' and old_path is distinct from o.path
          and pgfs_data.segment_of(version) = pgfs_data.segment_of(o.version)
    )
    select min(version) - 1 from inside
    where version > (select coalesce(max(version), 0) from inside where is_emptying is not true)
    having pgfs_data.find($1, o.path, pgfs_data.kept_view($1, min(version) - 1)) = o.inode
"""
_BY_OPERATIONS = f"""
    {_PRESENT}
    select {_COLUMNS}, coalesce(e.kind, o.kind) as kind, o.old_path,
           o.kind = 'rename' and not exists (
               select from pgfs_data.log_changes_of($1, o.inode) v where v.version < o.version offset 1
           ) as is_by_new_file
    from unnest($3::bigint[]) wanted(version)
    cross join lateral (select * from pgfs_data.log_at($1, wanted.version) o
                        where o.kind in ('unlink', 'rmdir') or o.kind = 'rename' and o.replaced is not null
                        limit 1) o
    left join pgfs_data.edit_around($1, o.version) e on true
    cross join lateral (
        select coalesce(e.version - 1, case when o.kind = 'rmdir' then ({_BEFORE_EMPTYING}) end, o.version - 1) as ref,
               coalesce(o.replaced, o.inode) as inode
        offset 0
    ) last
    cross join lateral (
        -- An edit may have moved it first.
        select case when e.version is null or pgfs_data.find($1, o.path, view) = last.inode then o.path
                    else (select pgfs_data.path_text(p) from pgfs_data.paths_at($1, last.inode, view) p limit 1)
               end as path, last.ref, a.mode, a.size
        from pgfs_data.kept_view($1, last.ref) view, pgfs_data.inode_at($1, last.inode, view) a offset 0
    ) gone
    where gone.path || '/' ^@ any ($4) and ($5::text[] is null or array[e.kind, o.kind] && $5)
    order by o.version desc
"""
# A file that the rollback only moved back to a former name is not deleted.
_BY_ROLLBACK = f"""
    {_PRESENT}
    select {_COLUMNS}, o.kind
    from pgfs_data.log_at($1, $3) o, lateral (
        select named.path, s.replaced as ref, was.mode, was.size
        from pgfs_data.segment s, pgfs_data.view_of($1, s.replaced) old_view, pgfs_data.view_of($1, $3) new_view,
             pgfs_data.suspect_paths($1, old_view, new_view, null) suspect,
             lateral (select pgfs_data.path_text(suspect.path)) named(path),
             lateral (select (suspect.before).*) was
        where s.workspace = $1 and s.number = pgfs_data.segment_of($3) and s.replaced is not null
          and not (pgfs_data.is_thinned($1, s.replaced) or pgfs_data.is_thinned($1, $3))
          and suspect.old is not null and named.path || '/' ^@ any ($4)
          and not exists (select from pgfs_data.inode_at($1, suspect.old, new_view) a where a.nlink > 0)
          and not exists (select from pgfs_data.find($1, named.path, new_view) other,
                                      pgfs_data.inode_at($1, other, new_view) a where a.mode >> 12 = was.mode >> 12)
        offset 0
    ) gone
    where $5::text[] is null or o.kind = any ($5)
    order by gone.path collate "C"
"""


async def removals(database: Database, branch: Branch, wanted: LogSelection) -> AsyncIterator[list[Removal]]:
    """Newest first, a page at a time. With `expand`, it also lists files that a save through a temporary
    file replaced.
    """
    place = branch.workspace_id, branch.id
    tops: list[str] = await database.value(
        "select array(select path || '/' from pgfs_data.trails($1, $3, pgfs_data.timeline($1, $2)) where $3 <> '/')",
        *place, wanted.path,
    ) or ["/"]  # fmt: skip
    async for versions in log_selection.pages(database, branch, replace(wanted, kinds=_REMOVING_KINDS, expand=True)):
        # A rollback's removals need a slow comparison of trees, so query them only when the caller gets there.
        for is_rollback, run in groupby(versions, lambda version: version == first_version(segment_of(version))):
            for argument in run if is_rollback else [list(run)]:
                query = _BY_ROLLBACK if is_rollback else _BY_OPERATIONS
                yield [
                    _removal(row)
                    for row in await database.fetch(query, *place, argument, tops, wanted.kinds or None)
                    if is_rollback or wanted.expand or not _is_save(row)
                ]


def _is_save(row: Row) -> bool:
    """Whether a rename is an editor's save. The name must look temporary, or `mv new old` would hide a real loss."""
    return bool(row["is_by_new_file"]) and paths.looks_temporary(row["old_path"], row["path"])


def _removal(row: Row) -> Removal:
    return Removal(
        row["path"], spell(row["ref"]), kind_of(row["mode"]), None if stat.S_ISDIR(row["mode"]) else row["size"],
        str(row["version"]), row["at"], row["kind"], row["actor"], row["process"], row["pid"], row["branch"],
        row["in_effect"], row["exists"],
    )  # fmt: skip
