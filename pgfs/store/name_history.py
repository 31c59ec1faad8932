"""Which inodes the names in directories have led to over time. `Trees` answers for one version instead."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from pgfs.model.branches import Branch
from pgfs.model.versions import View, tip_of
from pgfs.store.pg.database import Database, Row


async def changes_in(
    database: Database, workspace: int, versions: View
) -> dict[int, list[tuple[int, bytes, int | None]]]:
    """For each of these versions, the (directory, name, inode) that it set. The inode is None for a removal."""
    rows = await database.fetch(
        """
        select e.* from pgfs_data.stamped_inodes($1, $2) stamped,
             lateral (select version, directory, name, inode from pgfs_data.entry_version
                      where workspace::bigint = $1 and directory = stamped
                        and version >= lower($2::int8multirange) and version <@ $2::int8multirange offset 0) e
        """,
        workspace, versions,
    )  # fmt: skip
    found: defaultdict[int, list[tuple[int, bytes, int | None]]] = defaultdict(list)
    for version, directory, name, inode in rows:
        found[version].append((directory, name, inode))
    return found


async def reused(database: Database, branch: Branch, view: View, entries: Sequence[tuple[int, bytes, int]]) -> set[int]:
    """The indexes of the (directory, name, inode) whose name led to another inode, on the timeline or in the view."""
    rows = await database.fetch(
        """
        select p.n - 1
        from unnest($4::bigint[], $5::bytea[], $6::bigint[]) with ordinality p(directory, name, own, n)
        where exists (select from pgfs_data.entry_version e
                      where e.workspace = $1 and e.directory = p.directory and e.name = p.name and e.inode <> p.own
                        and e.version <@ (select pgfs_data.timeline($1, $2) + $3::int8multirange) offset 0)
        """,
        branch.workspace_id, branch.id, view, *zip(*entries, strict=True),
    )  # fmt: skip
    return {row[0] for row in rows}


async def ending_with(
    database: Database, workspace: int, directories: Collection[int], suffixes: Collection[bytes]
) -> list[tuple[int, bytes]]:
    """Each (directory, name) that ever existed and has one of the suffixes, which must not contain % or _."""
    rows = await database.fetch(
        """
        select distinct d, e.name from unnest($2::bigint[]) d,
             lateral (select name from pgfs_data.entry_version where workspace = $1 and directory = d
                        and name like any($3::bytea[]) offset 0) e
        """,
        workspace, list(directories), [b"%" + suffix for suffix in suffixes],
    )  # fmt: skip
    return [(row[0], row[1]) for row in rows]


async def first_and_last(
    database: Database,
    workspace: int,
    places: Collection[tuple[int, bytes]],
    suffixes: Sequence[bytes],
    start: View,
    end: View,
) -> list[Row]:
    """A row for each (directory, name) with each suffix appended.

    Its columns are the directory, the name, the suffix, the inode at `start`, and the last inode that got this name
    between `start` and `end`. Either inode may be None.
    """
    return await database.fetch(
        """
        select p.directory, p.name, suffix, first.inode, last.inode
        from unnest($2::bigint[], $3::bytea[]) p(directory, name) cross join unnest($4::bytea[]) suffix
        left join pgfs_data.entry_at($1, p.directory, p.name || suffix, $5) first on true
        left join lateral (select inode from pgfs_data.entry_version
                           where workspace = $1 and directory = p.directory and name = p.name || suffix
                             and inode is not null and version > $7 and version <@ $6::int8multirange
                           order by version desc limit 1) last on true
        """,
        workspace, *zip(*places, strict=True), suffixes, start, end, tip_of(start),
    )  # fmt: skip
