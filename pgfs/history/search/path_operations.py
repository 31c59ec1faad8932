"""Finds the operations that can leave a file version at or below some paths, so that grep need not read the others."""

from collections.abc import Sequence

from pgfs.store.pg.database import Database

_MOST_OPERATIONS = 100_000

_QUERY = """
    with direct as materialized (
        select o.version from unnest($2::text[]) top, pgfs_data.log_under($1, top) o limit $3
    ), above as materialized (
        select o.version from unnest($2::text[]) top, pgfs_data.operations_around($1, top, '{(,)}') o
        where o.old_path is not null and top not in (o.path, o.old_path)
    ), found as materialized (
        select version from direct union select version from above
        union
        select o.version from unnest($4::bigint[]) linked, pgfs_data.log_of($1, linked) o limit $3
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
        order by 1)
    where greatest((select count(*) from direct), (select count(*) from found)) < $3
"""


async def versions(database: Database, workspace: int, tops: Sequence[str], linked: Sequence[int]) -> list[int] | None:
    """In order, and from all branches. With each operation in an edit comes the edit's last. None if they are too many.

    `linked` are the files there with hard links, whose writes may be logged under any other path.
    """
    found: list[int] | None = await database.value(_QUERY, workspace, tops, _MOST_OPERATIONS, linked)
    return found
