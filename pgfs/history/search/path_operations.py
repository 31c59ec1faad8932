"""Finds the operations that can leave a file version at or below some paths, so that grep need not read the others.

It also tells whether a path has ever existed.
"""

from collections.abc import Sequence

from pgfs.model.versions import View
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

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


async def has_existed(database: Database, workspace: int, path: str, views: Sequence[View] = ()) -> bool:
    """Whether the path is in one of these trees, in any branch's or savepoint's tree, or anywhere in the log."""
    trees = Trees(database, workspace)
    for view in views:
        if await trees.find(view, path) is not None:
            return True
    found: bool = await database.value(
        """
        select exists (select from pgfs_data.log_under($1, $2))
            or exists (select from pgfs_data.operations_around($1, $2, '{(,)}') o
                       where o.old_path is not null
                         and pgfs_data.find($1, $2, pgfs_data.kept_view($1, o.version)) is not null)
            or exists (select from (select head from pgfs_data.branch where workspace = $1
                                    union all
                                    select version from pgfs_data.savepoint where workspace = $1) kept(version)
                       where pgfs_data.find($1, $2, pgfs_data.kept_view($1, version)) is not null)
        """,
        workspace, path,
    )  # fmt: skip
    return found
