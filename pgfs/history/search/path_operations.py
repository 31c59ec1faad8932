"""Finds the operations that can leave a file version at or below some paths, so that grep need not read the others."""

from collections.abc import Sequence
from typing import NamedTuple

from pgfs.store.pg.database import Database

_MOST_OPERATIONS = 100_000

# A file comes to a path by an operation of its own, or inside a directory that moves to, above or below that path.
# If it has had a hard link, its writes may be logged under any other path.
_QUERY = """
    with direct as materialized (
        select o.version, o.inode, o.replaced, o.kind, o.mode, o.path, o.old_path
        from unnest($2::text[]) top, pgfs_data.log_under($1, top) o limit $3
    ), above as materialized (
        select top, o.version from unnest($2::text[]) top, pgfs_data.operations_around($1, top, '{(,)}') o
        where o.old_path is not null and top not in (o.path, o.old_path)
    ), arrival as materialized (
        select place, pgfs_data.kept_view($1, version) as view
        from (select top, version from above
              union all
              select place, version from direct, unnest(array[path, old_path]) place
              where (kind = 'exchange' or old_path is not null and mode >> 12 = 4 and place = path)
                and exists (select from unnest($2::text[]) top where place || '/' ^@ (top || '/'))
             ) moves(place, version)
    ), held(inode) as (
        select inode from direct union select replaced from direct
        union
        select t.inode from arrival, pgfs_data.find($1, place, view) ino, pgfs_data.subtree($1, ino, view) t
        where view is not null and ino is not null
    ), linked as materialized (
        select inode from held
        where exists (select from pgfs_data.log_changes_of($1, held.inode) o where o.kind = 'link')
    ), found as materialized (
        select version from direct union select version from above
        union
        select o.version from linked, pgfs_data.log_of($1, linked.inode) o limit $3
    ), touched as materialized (
        select range_agg(int8range(version, version, '[]')) as versions from found
    )
    select array(
        select version from found
        union
        select e.version + e.span from found, pgfs_data.edit_around($1, found.version) e
        union
        select pgfs_data.first_version(s.number) from pgfs_data.segment s
        where s.workspace = $1 and s.replaced is not null
          and exists (select from pgfs_data.stretches_between($1, s.replaced, s.base) stretch
                      where stretch && (select versions from touched)
                         or pgfs_data.last_thinned($1, multirange(stretch)) is not null)
        order by 1), array(table linked)
    where greatest((select count(*) from direct), (select count(*) from found)) < $3
      and not exists (select from arrival where view is null)
"""


class PathOperations(NamedTuple):
    versions: list[int]
    """In order, and from all branches. With each operation in an edit comes the edit's last."""
    linked: list[int]
    """The files there that have had a hard link."""


async def find(database: Database, workspace: int, tops: Sequence[str]) -> PathOperations | None:
    """None if the whole log must be read: the operations are too many, or gc has thinned what a directory brought."""
    if not tops or "/" in tops:
        return None
    rows = await database.fetch(_QUERY, workspace, tops, _MOST_OPERATIONS)
    return PathOperations(*rows[0]) if rows else None
