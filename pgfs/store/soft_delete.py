"""Deletes savepoints, branches and workspaces.

A deleted branch or workspace is only renamed and marked, so it can be undeleted until gc erases it. Deleting a branch
does not affect its forks.
"""

from datetime import datetime

from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.store.log.tables import LARGE_TABLES, TABLES
from pgfs.store.pg.database import Connection, Database, Row
from pgfs.store.private_server import checkpoint_pacing
from pgfs.store.private_server.disk_space import AMPLE, HomeDisk

_PAGES_PER_STEP, _PAGES_OF_CHUNKS_PER_STEP = 1024, 3
SCRATCH = "^(bisect|review|drill)-[0-9a-f]{8}@deleted-"
"""Matches the name of a temporary branch that a command made for itself, and has deleted."""


async def delete_savepoint(database: Database, branch: Branch, name: str) -> None:
    """Each fork that could use the savepoint gets its own copy of it."""
    await database.fetch(
        """
        with gone as (
            delete from pgfs_data.savepoint
            where workspace = $1 and name = $3
              and branch = (select branch from pgfs_data.savepoints_of($1, $2) where name = $3)
            returning branch
        )
        insert into pgfs_data.savepoint
        select $1, b.id, s.name, s.version, s.created_at, s.message, s.actor, s.automatic, s.metadata, s.expires_at,
               s.attachments, s.risk, s.needed_at
        from gone, pgfs_data.branch b, pgfs_data.savepoints_of($1, b.id) s
        where b.workspace = $1 and b.id <> $2 and b.deleted_at is null and s.branch = gone.branch and s.name = $3
        on conflict do nothing
        """,
        branch.workspace_id, branch.id, name,
    )  # fmt: skip


async def delete_branch(database: Database, branch: Branch) -> None:
    """Its rows stay, as forks and merges build on them. A disconnected writer later commits to a rescue branch."""
    async with database.transaction() as connection:
        await _lock_unwritten(connection, branch, branch.id)
        await connection.execute(
            """
            update pgfs_data.branch
            set name = name || '@deleted-' || id, deleted_at = clock_timestamp(), lease_holder = null
            where workspace = $1 and id = $2 and deleted_at is null
            """,
            branch.workspace_id, branch.id,
        )  # fmt: skip


async def delete_workspace(database: Database, branch: Branch) -> None:
    """Frees the workspace's name. Its rows stay until it is erased."""
    async with database.transaction() as connection:
        await _lock_unwritten(connection, branch, None)
        await connection.execute(
            "update pgfs_data.workspace set name = name || '@deleted-' || id, deleted_at = clock_timestamp()"
            " where id = $1 and deleted_at is null",
            branch.workspace_id,
        )


async def deleted_workspaces(database: Database) -> list[Row]:
    """Newest first."""
    return await database.fetch(
        "select id, split_part(name, '@', 1) as name, name as full_name, deleted_at, retention"
        " from pgfs_data.workspace where deleted_at is not null order by deleted_at desc"
    )


async def deleted_branches(database: Database, workspace: int) -> list[Row]:
    """The deleted branches whose last tree gc has not thinned, newest first."""
    return await database.fetch(
        "select id, split_part(name, '@', 1) as name, name as full_name, deleted_at from pgfs_data.branch"
        " where workspace = $1 and deleted_at is not null and name !~ $2"
        " and not pgfs_data.is_thinned($1, head) and not pgfs_data.is_thinned($1, head, true) order by deleted_at desc",
        workspace, SCRATCH,
    )  # fmt: skip


async def undelete_branch(database: Database, workspace: int, branch: int, name: str) -> int | None:
    """Returns its head, or None if the name is taken."""
    async with database.transaction() as connection:
        await connection.execute("select from pgfs_data.workspace where id = $1 for no key update", workspace)
        await connection.execute(
            "select pgfs_data.hold($1, head, true) from pgfs_data.branch where workspace = $1 and id = $2",
            workspace,
            branch,
        )
        head: int | None = await connection.fetchval(
            "update pgfs_data.branch set name = $3, deleted_at = null where workspace = $1 and id = $2"
            " and not exists (select from pgfs_data.branch where workspace = $1 and name = $3)"
            " and not exists (select from pgfs_data.savepoints_of($1, $2) where name = $3)"
            " and not pgfs_data.is_reserved_name($3) returning head",
            workspace, branch, name,
        )  # fmt: skip
    return head


async def undelete_workspace(database: Database, workspace: int, name: str) -> bool:
    """False if the name is taken."""
    query = (
        "update pgfs_data.workspace set name = $2, deleted_at = null where id = $1"
        " and not exists (select from pgfs_data.workspace where name = $2) returning true"
    )
    return bool(await database.value(query, workspace, name))


async def erase_if_deleted(database: Database, workspace: int, at: datetime) -> bool:
    """Erases the workspace, unless it was undeleted after its deletion at that time."""
    async with database.transaction() as connection:
        await _lock_branches(connection, workspace)
        query = "select true from pgfs_data.workspace where id = $1 and deleted_at = $2 for update"
        if is_deleted := bool(await connection.fetchval(query, workspace, at)):
            await erase(connection, workspace)
    return is_deleted


async def erase_workspace(database: Database, branch: Branch) -> bool:
    """Erases the workspace at once. Returns True, so that it can stand in for erase_if_deleted()."""
    async with database.transaction() as connection:
        await _lock_unwritten(connection, branch, None)
        await erase(connection, branch.workspace_id)
    return True


async def erase_scratch(database: Database, workspace: int) -> None:
    """Erases a command's temporary workspace, even if one of its writers still counts as alive."""
    async with database.transaction() as connection:
        await _lock_branches(connection, workspace)
        await erase(connection, workspace)


async def erase(connection: Connection, workspace: int) -> None:
    """Deletes all of a workspace's rows. Call it in a transaction that has locked the workspace's branches."""
    await connection.execute("select from pgfs_data.workspace where id = $1 for update", workspace)
    for table in TABLES:
        if table in LARGE_TABLES and (disk := checkpoint_pacing.disk_of(connection)) and disk.free() < AMPLE:
            await _erase_in_steps(connection, disk, table, workspace)
        await connection.execute(f"delete from pgfs_data.{table} where workspace = $1", workspace)
    await connection.execute("update pgfs_data.bucket set erased_at = now() where workspace = $1", workspace)
    await connection.execute("delete from pgfs_data.workspace where id = $1", workspace)


async def _erase_in_steps(connection: Connection, disk: HomeDisk, table: str, workspace: int) -> None:
    """Deletes a few pages at a time, since one statement could fill the disk with write-ahead log."""
    name, step = f"pgfs_data.{table}", _PAGES_OF_CHUNKS_PER_STEP if table == "chunk" else _PAGES_PER_STEP
    for first in range(0, await connection.fetchval("select pg_relation_size($1::text::regclass) / 8192", name), step):
        await checkpoint_pacing.pace(connection, disk)
        await connection.execute(
            f"delete from {name} where ctid >= $2::tid and ctid < $3::tid and workspace + 0 = $1",
            workspace, (first, 0), (first + step, 0),
        )  # fmt: skip


async def _lock_branches(connection: Connection, workspace: int) -> None:
    await connection.execute("select from pgfs_data.branch where workspace = $1 order by id for update", workspace)


async def _lock_unwritten(connection: Connection, branch: Branch, only: int | None) -> None:
    """Locks the branch `only`, or all of the workspace's. Raises if one of them has a live writer."""
    for name, place in await connection.fetch(
        "select name, (select min(m.place) from pgfs_data.member m where m.workspace = $1 and m.branch = b.id"
        "              and m.writes and pgfs_data.is_alive(m.seen_at))"
        " from pgfs_data.branch b where workspace = $1 and id = coalesce($2, id) order by id for update",
        branch.workspace_id, only,
    ):  # fmt: skip
        if place:
            raise PgfsError(f"{branch.workspace}/{name} is being written by {place}.", "unmount it there first")
