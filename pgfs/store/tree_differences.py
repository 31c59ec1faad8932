"""Finds what a rollback changes, from the rows that were written between two trees. It does not walk either tree."""

from collections.abc import Sequence
from typing import NamedTuple

from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_FIELDS = len(Attributes.__struct_fields__)

# In both queries, $1 is the workspace, $2 the old view, $3 the new view, and $4 the versions that only one has.
_STAYING = """
    with staying as materialized (
        select c.inode, n, o, (n).mode >> 12 = 4 as is_directory
        from (select i.inode
              from unnest($5::int8multirange) stretch,
                   lateral (select last_version from pgfs_data.batch
                            where workspace = $1 and last_version >= upper(stretch) - 1
                            order by last_version limit 1) batch,
                   lateral (select inode from pgfs_data.inode_version
                            where workspace::bigint = $1 and last_version between lower(stretch) and batch.last_version
                              and version < upper(stretch) and (nlink > 0 or last_version >= upper(stretch))
                            offset 0) i
              union
              select o.inode from pgfs_data.log_in($1, $5) o
              where o.change = 'modified' and $5 <> $4::int8multirange) c,
             lateral (select inode from pgfs_data.inode_version  -- much cheaper than a state that is not there
                      where workspace = $1 and inode = c.inode and version <@ $3::int8multirange limit 1) in_new,
             lateral (select inode from pgfs_data.inode_version
                      where workspace = $1 and inode = in_new.inode and version <@ $2::int8multirange limit 1) shared,
             lateral (select n from pgfs_data.inode_at($1, shared.inode, $3) n where n.nlink > 0 offset 0) new,
             lateral (select o from pgfs_data.inode_at($1, shared.inode, $2) o where o.nlink > 0 offset 0) old
    ), marked as materialized (
        select s.*, case
            when is_directory then exists (
                select from pgfs_data.entry_version e
                left join pgfs_data.entry_at($1, s.inode, e.name, $2) old on true
                left join pgfs_data.entry_at($1, s.inode, e.name, $3) new on true
                where e.workspace::bigint = $1 and e.directory = s.inode and e.version <@ $4
                  and e.version >= lower($4) and e.version < upper($4)
                  and old.inode is distinct from new.inode offset 0)
            else ((n).size, (n).generation) <> ((o).size, (o).generation) or exists (
                select from pgfs_data.block_version b
                where b.workspace = $1 and b.inode = s.inode and b.generation = (n).generation
                  and b.version >= (select first_version from pgfs_data.batch
                                    where workspace = $1 and last_version >= lower($4) order by last_version limit 1)
                offset 0)
        end as may_differ
        from staying s
    ), placed as materialized (
        select m.*, p.* from marked m
        left join lateral (select * from pgfs_data.places_at($1, m.inode, $3) offset 0) p on true
        where may_differ or ((n).mtime, (n).mtime_ns) < ((o).mtime, (o).mtime_ns)
    )
    select coalesce(parent.path || '/'::bytea || p.name, ''), p.inode, p.may_differ,
           not p.may_differ and exists (
               select from pgfs_data.inode_version i
               where i.workspace = $1 and i.inode = p.inode and i.version <@ $2 and i.version <@ $4
                 and i.version = pgfs_data.first_version(pgfs_data.segment_of(i.version)) offset 0),
           (p.n).*, (p.o).*
    from placed p
    left join (select directory, (select pgfs_data.paths_at($1, directory, $3) limit 1) as path
               from (select distinct directory from placed where directory is not null) d offset 0) parent
        using (directory)
    where (parent.path is not null or p.inode = 1) and pgfs_data.readable($1, $2) and pgfs_data.readable($1, $3)
"""
_ARRIVING = """
    select d.n - 1, e.name, new.inode, old.inode, a.*, b.*
    from unnest($5::bigint[]) with ordinality d(inode, n)
    cross join lateral (
        select name from (
            select name, bool_or(inode is not null) as is_named,
                   sum(bool_and(inode is null)::integer) over (rows unbounded preceding) as removals
            from pgfs_data.entry_version
            where workspace::bigint = $1::integer and directory = d.inode and version <@ $4::int8multirange
              and version >= lower($4) and version < upper($4) and (inode is not null or version <@ $2::int8multirange)
            group by name) stamped
        where is_named or removals <= coalesce($6::bigint, removals) offset 0) e
    cross join lateral (select inode from pgfs_data.entry_at($1, d.inode, e.name, $3)
                        where inode is not null offset 0) new
    left join pgfs_data.entry_at($1, d.inode, e.name, $2) old on true
    cross join pgfs_data.inode_at($1, new.inode, $3) a
    left join pgfs_data.inode_at($1, old.inode, $2) b on true
    where new.inode is distinct from old.inode and pgfs_data.readable($1, $2) and pgfs_data.readable($1, $3)
"""


class StayingInode(NamedTuple):
    path: bytes
    """In the new tree."""
    inode: int
    may_differ: bool
    """Whether its content, or a directory's entries, may differ between the trees."""
    has_rollback_time: bool
    """Whether it does not differ, and an earlier rollback gave it a new time in the old tree."""
    new: Attributes
    old: Attributes


class ArrivingEntry(NamedTuple):
    directory_index: int
    name: bytes
    new: tuple[int, Attributes]
    old: tuple[int, Attributes] | None


async def staying(
    database: Database, workspace: int, old: View, new: View, between: View, searched: View
) -> list[StayingInode]:
    """The inodes that both trees have, and whose content or entries may differ, or whose mtime would go back.

    `between` are the versions that only one of the trees has, and `searched` those of them that are worth reading.
    """
    rows = await database.fetch(_STAYING, workspace, old, new, between, searched)
    return [
        StayingInode(path, inode, may_differ, is_stamped, Attributes(*fields[:_FIELDS]), Attributes(*fields[_FIELDS:]))
        for path, inode, may_differ, is_stamped, *fields in rows
    ]


async def arriving(
    database: Database,
    workspace: int,
    old: View,
    new: View,
    between: View,
    directories: Sequence[int],
    most_removals: int | None,
) -> list[ArrivingEntry]:
    """The names in these directories that lead to another inode in the new tree.

    For each directory, it looks at no more than `most_removals` of the names that were only removed in between.
    """
    rows = await database.fetch(_ARRIVING, workspace, old, new, between, directories, most_removals)
    return [
        ArrivingEntry(
            index,
            name,
            (new_inode, Attributes(*fields[:_FIELDS])),
            None if old_inode is None else (old_inode, Attributes(*fields[_FIELDS:])),
        )
        for index, name, new_inode, old_inode, *fields in rows
    ]
