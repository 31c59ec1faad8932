"""Starts segments. Counter 0 of each is an operation, in a batch of its own."""

from uuid import UUID

from pgfs.model.clock import as_datetime
from pgfs.model.operations import Operation
from pgfs.model.versions import first_version
from pgfs.store import rows
from pgfs.store.database import Connection

FIRST_CHAIN = bytes(32)


async def start_branch(
    connection: Connection,
    workspace: int,
    name: str,
    base: int | None,
    operation: Operation,
    writer: UUID,
    position: int | None = None,
) -> int:
    """Call in a transaction. Returns the new branch's id."""
    number = await _next_number(connection, workspace)
    chain = await connection.fetchval(
        "select chain from pgfs_data.batch where workspace = $1 and last_version >= $2 order by last_version limit 1",
        workspace, base,
    )  # fmt: skip
    await connection.execute(
        "insert into pgfs_data.branch (workspace, id, name, head, head_at, chain) values ($1, $2, $3, $4, $5, $6)",
        workspace, number, name, first_version(number), as_datetime(operation.at), chain or FIRST_CHAIN,
    )  # fmt: skip
    await _open(connection, workspace, (number, number, base, None), operation, writer, position)
    return number


async def continue_from(
    connection: Connection, workspace: int, branch: int, base: int, head: int, operation: Operation, writer: UUID
) -> int:
    """Call in a transaction that has locked the branch at `head`. Returns its new head."""
    number = await _next_number(connection, workspace)
    await _open(connection, workspace, (number, branch, base, head), operation, writer, None)
    return first_version(number)


async def _next_number(connection: Connection, workspace: int) -> int:
    number: int = await connection.fetchval(
        "update pgfs_data.workspace set next_segment = next_segment + 1 where id = $1 returning next_segment - 1",
        workspace,
    )
    return number


async def _open(
    connection: Connection,
    workspace: int,
    segment: tuple[int, int, int | None, int | None],
    operation: Operation,
    writer: UUID,
    position: int | None,
) -> None:
    number, branch, base, replaced = segment
    version = operation.version = first_version(number)
    batch = rows.Batch(rows.operation_rows(workspace, [operation]), rows.inode_rows(workspace, [operation]), [], [], [])
    await connection.execute(
        """
        with started as (
            insert into pgfs_data.segment values ($1, pgfs_data.segment_of($3), $2, $10, $11)
        ), moved as (
            update pgfs_data.branch set head = $3, head_at = $4, chain = sha256(chain || $5)
            where workspace = $1 and id = $2 returning chain
        ), logged as (
            insert into pgfs_data.operation select * from unnest($8::pgfs_data.operation[])
        ), stated as (
            insert into pgfs_data.inode_version select * from unnest($9::pgfs_data.inode_version[])
        )
        insert into pgfs_data.batch select $1, $3, $3, $6, $7, $5, chain from moved
        """,
        workspace, branch, version, as_datetime(operation.at), batch.digest(segment), writer, position or version,
        batch.operations, batch.inodes, base, replaced,
    )  # fmt: skip
