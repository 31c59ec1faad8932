"""`pgfs log --deleted`: lists removed files and directories, each with a version that still has it."""

import stat
from collections.abc import AsyncIterator
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from pgfs.history.search import log_selection
from pgfs.history.search.log_selection import LogSelection
from pgfs.history.trees.tree_reader import kind_of
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.history import Removal
from pgfs.model.limits import DATABASES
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
# A directory is emptied before it is removed, so find the version before that began. It may have taken several
# commands, as in `rm d/*; rm -r d`.
_BEFORE_EMPTYING = """
    with inside as (
        select version, kind in ('unlink', 'rmdir') and path <> o.path
                        and (pid = o.pid or actor = o.actor and at > o.at - interval '10 minutes') as is_emptying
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
_CANDIDATES = """
    select o.version, o.path, o.kind = 'rmdir'
    from unnest($2::bigint[]) wanted, pgfs_data.log_at($1, wanted) o
    where o.kind in ('unlink', 'rmdir') or o.kind = 'rename' and o.replaced is not null
    order by o.version desc
"""


class Candidate(NamedTuple):
    """An operation that removed or replaced a path. It costs far less to read than its Removal does."""

    version: int
    path: str
    is_directory: bool
    removal: Removal | None = None
    """Set for those of a rollback."""


class Reader:
    def __init__(self, database: Database, branch: Branch, wanted: LogSelection, tops: list[str]) -> None:
        self._database, self._branch, self._wanted, self._tops = database, branch, wanted, tops

    @classmethod
    async def open(cls, database: Database, branch: Branch, wanted: LogSelection) -> "Reader":
        tops = await database.value(
            "select array(select path || '/' from pgfs_data.trails($1, $3, pgfs_data.timeline($1, $2))"
            " where $3 <> '/')",
            branch.workspace_id, branch.id, wanted.path,
        )  # fmt: skip
        return cls(database, branch, wanted, tops or ["/"])

    async def candidates(self) -> AsyncIterator[list[Candidate]]:
        """Newest first, a page at a time. A page is either of one rollback, or of none."""
        removing = replace(self._wanted, kinds=_REMOVING_KINDS, expand=True)
        async for versions in log_selection.pages(self._database, self._branch, removing):
            for is_rollback, run in groupby(versions, lambda version: version == first_version(segment_of(version))):
                if not is_rollback:
                    rows = await self._database.fetch(_CANDIDATES, self._branch.workspace_id, list(run))
                    yield [Candidate(*row) for row in rows]
                    continue
                # A rollback's removals need a slow comparison of trees, so query them only when the caller gets there.
                for version in run:
                    found = map(_removal, await self._fetch(_BY_ROLLBACK, version))
                    yield [Candidate(version, each.path, each.file_kind == "directory", each) for each in found]

    async def described(self, candidates: list[Candidate]) -> list[Removal]:
        """For some of one page. A file that a save through a temporary file replaced is listed only with `expand`."""
        if not candidates or candidates[0].removal:
            return [each.removal for each in candidates if each.removal]
        rows = await self._fetch(_BY_OPERATIONS, [each.version for each in candidates])
        return [_removal(row) for row in rows if self._wanted.expand or not _is_save(row)]

    async def _fetch(self, query: str, versions: int | list[int]) -> list[Row]:
        place = self._branch.workspace_id, self._branch.id
        rows = await self._database.fetch(query, *place, versions, self._tops, self._wanted.kinds or None)
        return [row for row in rows if not paths.contains(DATABASES, row["path"])]


async def removals(database: Database, branch: Branch, wanted: LogSelection) -> AsyncIterator[list[Removal]]:
    """Newest first, a page at a time."""
    reader = await Reader.open(database, branch, wanted)
    async for page in reader.candidates():
        yield await reader.described(page)


def _is_save(row: Row) -> bool:
    """Whether a rename is an editor's save. The name must look temporary, or `mv new old` would hide a real loss."""
    return bool(row["is_by_new_file"]) and paths.looks_temporary(row["old_path"], row["path"])


def _removal(row: Row) -> Removal:
    return Removal(
        row["path"], spell(row["ref"]), kind_of(row["mode"]), None if stat.S_ISDIR(row["mode"]) else row["size"],
        str(row["version"]), row["at"], row["kind"], row["actor"], row["process"], row["pid"], row["branch"],
        row["in_effect"], row["exists"],
    )  # fmt: skip
