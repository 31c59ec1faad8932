"""Creates and finds workspaces and their branches."""

import os
import stat
import uuid
from datetime import datetime
from typing import NamedTuple

from pgfs.errors import PgfsError
from pgfs.model import names
from pgfs.model.branches import Branch, WorkspaceSummary
from pgfs.model.clock import as_datetime
from pgfs.model.operations import ROOT, Attributes, Caller, Operation
from pgfs.store import soft_delete
from pgfs.store.content.keys import Key
from pgfs.store.log import operation_clock, segments
from pgfs.store.pg import tokens
from pgfs.store.pg.database import Database

_INODES_SKIPPED = 1 << 26
_BRANCHES = """
    select w.name, b.name, w.id, w.uuid::text, b.id, (select pgfs_data.database_identity())
    from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = w.id
"""


class Head(NamedTuple):
    version: int
    at: datetime


async def create(
    database: Database, name: str, caller: Caller, mode: int = 0o755, key: Key | None = None
) -> Branch | None:
    """Returns the main branch, or None if the name is taken. With a key, the workspace is encrypted."""
    if await tokens.stands_in_for_creating(database, name):
        return None
    dated, identity, key_check = operation_clock.stamp(0), uuid.uuid4(), None
    if key:
        from pgfs.store.content import encryption

        key_check = encryption.key_check(key, identity)
    root = Attributes.new(stat.S_IFDIR | mode, os.geteuid(), os.getegid())
    async with database.transaction() as connection:
        row = await connection.fetchrow(
            "insert into pgfs_data.workspace (name, created_at, uuid, key_check) values ($1, $2, $3, $4)"
            " on conflict (name) do nothing returning id, uuid::text, pgfs_data.database_identity()",
            name, as_datetime(dated.at), identity, key_check,
        )  # fmt: skip
        if row is None:
            return None
        operation = Operation("init", caller, ROOT, b"/", root, ((ROOT, root),))
        dated.apply(operation)
        branch = await segments.start_branch(connection, row[0], names.MAIN, None, operation, uuid.uuid4())
        return Branch(name, names.MAIN, row[0], row[1], branch, row[2])


async def find(database: Database, workspace: str, branch: str) -> Branch:
    spelled = f"{workspace}/{branch}"
    row = await database.row(
        f"{_BRANCHES} join pgfs_data.find_branch($1) f on (f.workspace, f.id) = (w.id, b.id)", spelled
    )
    assert row is not None
    return Branch(*row)


async def find_again(database: Database, remembered: Branch) -> Branch | None:
    """Finds a remembered branch, even if it was renamed or its database was moved."""
    row = await database.row(
        f"{_BRANCHES} where w.uuid = $1 and b.id = $2 and b.deleted_at is null and w.deleted_at is null",
        remembered.workspace_uuid,
        remembered.id,
    )
    return Branch(*row) if row else None


async def branches(database: Database, workspace: int | None = None, ids: list[int] | None = None) -> list[Branch]:
    """Includes deleted branches, since a spool may still hold their operations."""
    rows = await database.fetch(
        f"{_BRANCHES} where w.id = coalesce($1, w.id) and ($2::integer[] is null or b.id = any($2))"
        " order by w.name, b.id",
        workspace, ids,
    )  # fmt: skip
    return [Branch(*row) for row in rows]


async def living_branches(database: Database, workspace: int) -> list[Branch]:
    rows = await database.fetch(f"{_BRANCHES} where w.id = $1 and b.deleted_at is null order by b.id", workspace)
    return [Branch(*row) for row in rows]


async def summaries(database: Database) -> list[WorkspaceSummary]:
    rows = await database.fetch(
        "select w.name, w.created_at, max(b.head_at), array_agg(b.name order by b.id)"
        " from pgfs_data.workspace w join pgfs_data.branch b on b.workspace = w.id"
        " where b.deleted_at is null and w.deleted_at is null group by w.id order by w.name"
    )
    return [WorkspaceSummary(*row) for row in rows]


async def head(database: Database, branch: Branch) -> Head:
    row = await database.row(
        "select head, head_at from pgfs_data.branch where workspace = $1 and id = $2", branch.workspace_id, branch.id
    )
    if row is None:
        raise PgfsError(f"{branch} no longer exists.", "pgfs workspaces")
    return Head(*row)


async def rescue_branches(database: Database, workspace: int) -> list[str]:
    rows = await database.fetch(
        "select b.name from pgfs_data.branch b where b.workspace = $1 and b.deleted_at is null"
        " and 'rescue' = (select kind from pgfs_data.log_at($1, pgfs_data.first_version(b.id)))",
        workspace,
    )
    return [row[0] for row in rows]


async def reserve_inodes(database: Database, workspace: int, count: int) -> range:
    """After a failover it skips many numbers, since mounts may hold reservations that the standby never got."""
    end = await database.value(
        "update pgfs_data.workspace"
        " set next_inode = next_inode + $2 + least(abs(present - wal_timeline), 8) * $3::bigint, wal_timeline = present"
        " from pgfs_data.wal_timeline() present where id = $1 returning next_inode",
        workspace, count, _INODES_SKIPPED,
    )  # fmt: skip
    return range(end - count, end)


async def discard_if_unused(database: Database, workspace: int) -> None:
    """Takes back the creation of a workspace whose first mount failed."""
    async with database.transaction() as connection:
        branches = await connection.fetch(
            "select head = pgfs_data.first_version(1) and lease_holder is null from pgfs_data.branch"
            " where workspace = $1 for update",
            workspace,
        )
        if all(unused for (unused,) in branches):
            await soft_delete.erase(connection, workspace)


async def is_work_of(database: Database, workspace: int, pid: int) -> bool:
    """Whether one process made all of its operations."""
    return not await database.value(
        "select exists (select from pgfs_data.log_all($1) where pid is distinct from $2)",
        workspace, pid,
    )  # fmt: skip
