"""The stored history of single files, for blame and grep: which files each came from, and what was written to it."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from pgfs.model.blocks import BLOCK_BITS
from pgfs.store.pg.database import Database, Row

# A file that gets a name succeeds the one that had it. If that left earlier, then only as part of one save:
# the same actor has just removed it, or moved it to a backup such as f~.
_HERITAGE = """
    select named.version, false as is_origin, previous.inode, vacated.version - 1 as tip
    from pgfs_data.entry_version named
    cross join lateral (
        select e.version, e.inode from pgfs_data.entry_version e
        where e.workspace = $1 and e.directory = named.directory and e.name = named.name
          and e.version < named.version and e.version <@ v.view order by e.version desc limit 1
    ) last
    cross join lateral (select case when last.inode is null then last.version else named.version end) vacated(version)
    cross join lateral (
        select e.inode from pgfs_data.entry_version e
        where e.workspace = $1 and e.directory = named.directory and e.name = named.name
          and e.version < vacated.version and e.version <@ v.view order by e.version desc limit 1
    ) previous
    where named.workspace = $1 and named.inode = heir.inode and named.version <@ v.view
      and previous.inode <> heir.inode
      and (last.inode is not null or (
          select came.actor is not distinct from went.actor and came.at < went.at + interval '1 minute'
                 and (went.kind = 'unlink' or went.path ^@ went.old_path)
          from pgfs_data.log_at($1, named.version) came, pgfs_data.log_at($1, last.version) went))
    union all
    select made.version, true, made.origin, (select source from pgfs_data.edit_around($1, made.version))
    from pgfs_data.log_changes_of($1, heir.inode) made
    where made.origin is not null and made.version <@ v.view
"""


async def ancestors(database: Database, workspace: int, inode: int, tip: int) -> list[Row]:
    """The files that an inode replaced, or was merged or restored from, up to version `tip`; and theirs in turn.

    A row has the heir's inode and tip, the version at which it took over, whether an edit made it from the ancestor,
    and the ancestor's inode and tip. The first row is the given file, with 0 for its heir. Rows are in version order.
    """
    return await database.fetch(
        f"""
        with recursive kin(heir, heir_tip, version, is_origin, inode, tip) as (
            select 0::bigint, 0::bigint, 0::bigint, false, $2::bigint, $3::bigint
            union
            select heir.inode, heir.tip, h.*
            from kin heir, pgfs_data.view_of($1, heir.tip) v(view), lateral ({_HERITAGE} offset 0) h
            where h.tip is not null and not pgfs_data.is_thinned($1, h.tip)
              and h.version > (select coalesce(pgfs_data.horizon($1, heir.inode, v.view), 0))
        )
        select * from kin order by version, is_origin
        """,
        workspace, inode, tip,
    )  # fmt: skip


async def writes(database: Database, workspace: int, files: Sequence[tuple[int, int]], most_bytes: int) -> list[Row]:
    """A row for each (inode, tip), in the same order. `size` is None unless the inode is a regular file at its tip.

    `blocks` has what was written to its first `most_bytes`, and `versions` the operations that finished a version.
    `horizon` is set if gc has thinned its early history. The columns that end in `_then` describe the file there.
    """
    return await database.fetch(
        """
        select v.view, a.size, a.generation, horizon, was.size as size_then, was.generation as generation_then,
               (select at from pgfs_data.log_at($1, f.tip)) as at,
               (select least(i.last_version, f.tip) from pgfs_data.inode_version i
                where i.workspace = $1 and i.inode = f.inode and i.version <@ v.view
                order by i.version desc limit 1) as last,
               array(select (b.generation, b.block, b.version, b.slices) from pgfs_data.block_version b
                     where b.workspace = $1 and b.inode = f.inode and b.block < $4 and b.version <@ v.view
                     order by b.version) as blocks,
               array(select (o.version, o.at, o.size) from pgfs_data.log_changes_of($1, f.inode) o
                     where o.version <@ v.view) as versions
        from unnest($2::bigint[], $3::bigint[]) with ordinality f(inode, tip, n)
        cross join pgfs_data.view_of($1, f.tip) v(view)
        left join pgfs_data.inode_at($1, f.inode, v.view) a on pgfs_data.kind_of(a.mode) = 'file'
        cross join pgfs_data.horizon($1, f.inode, v.view) horizon
        left join pgfs_data.inode_at($1, f.inode, pgfs_data.view_of($1, horizon)) was on true
        where pgfs_data.readable($1, v.view)
        order by n
        """,
        workspace, *zip(*files, strict=True), most_bytes >> BLOCK_BITS,
    )  # fmt: skip


class Interval(NamedTuple):
    """The time between two versions of a file, in one segment."""

    inode: int
    generation: int
    after: int
    until: int


# A row that stands alone begins with a copy of the block's older slices, under the row's version. Those ascend, so in a
# file without holes a slice among them is a write to existing bytes only if it starts before the end of the last one.
_FIRST_CHANGES = """
    select f.inode, f.generation, f.tips[c.n], c.first
    from (select inode, generation, array_agg(after order by after) as tips, min(after) as after, max(until) as until
          from unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[]) given(inode, generation, after, until)
          group by inode, generation) f,
         lateral (
             select width_bucket(version - 1, f.tips), min(first) from (
                 select b.version + s.after, (b.block << 20) + s.start,
                        b.depth > 0 or s.after > 0 or s.chunk is null
                            or s.start < lag(s.start + s.length) over (partition by b.block, b.version order by s.n)
                 from pgfs_data.block_version b, pgfs_data.slices(b.slices) s
                 where b.workspace = $1 and b.inode = f.inode and b.generation = f.generation and b.version <= f.until
                   and b.version >= (select first_version from pgfs_data.batch
                                     where workspace = $1 and last_version >= f.after order by last_version limit 1)
             ) written(version, first, is_new)
             where is_new and version > f.after and version <= f.until group by 1
         ) c(n, first)
    union all
    select inode, generation, after, 0
    from unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[]) given(inode, generation, after, until)
    where after < (select max(last_version) from pgfs_data.batch
                   where workspace = $1 and digest is null and last_version > $7
                     and last_version <= (select min(last_version) from pgfs_data.batch
                                          where workspace = $1 and last_version >= $6))
"""


async def first_changes(database: Database, workspace: int, intervals: Sequence[Interval]) -> dict[Interval, int]:
    """For each interval, an offset below which the file did not change. A file's intervals must not overlap.

    That holds for files that had no holes. It is 0 where gc or purge may have changed the record of the writes.
    """
    lasting = [each for each in intervals if each.after < each.until]
    found: dict[tuple[int, ...], int] = {}
    if lasting:
        columns = list(zip(*lasting, strict=True))
        for *key, offset in await database.fetch(_FIRST_CHANGES, workspace, *columns, max(columns[3]), min(columns[2])):
            found[tuple(key)] = min(offset, found.get(tuple(key), offset))
    return {each: found.get(each[:3], sys.maxsize) for each in intervals}


# gc removes old operations from the log, and the states miss a link that lasted less than a batch. So both are read.
_LINKED = """
    select inode from pgfs_data.inode_version where workspace = $1 and nlink > 1 and mode >> 12 <> 4
    union
    select inode from pgfs_data.log_all($1) where kind = 'link'
"""
_LINKED_BELOW = """
    with recursive along(inode, rest) as (
        select 1::bigint, pgfs_data.path_names(top) from unnest($2::text[]) top
        union
        select e.inode, rest[2:] from along,
               lateral (select inode from pgfs_data.entry_version
                        where workspace = $1 and directory = along.inode and name = rest[1] offset 0) e
    ), below(inode) as (
        select inode from along where cardinality(rest) = 0
        union
        select e.inode from below,
               lateral (select inode from pgfs_data.entry_version
                        where workspace = $1 and directory = below.inode offset 0) e
    )
    select inode from below
    where exists (select from pgfs_data.inode_version i
                  where workspace = $1 and i.inode = below.inode and nlink > 1 and mode >> 12 <> 4 offset 0)
       or exists (select from pgfs_data.log_changes_of($1, below.inode) o where o.kind = 'link')
"""


async def hard_linked(database: Database, workspace: int, tops: Sequence[str]) -> list[int]:
    """The files that have ever had several names. With `tops`, only those that may have been at or below one."""
    rows = await (database.fetch(_LINKED_BELOW, workspace, tops) if tops else database.fetch(_LINKED, workspace))
    return [row[0] for row in rows]
