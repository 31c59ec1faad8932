"""Starts segments. Counter 0 of each is an operation, in a batch of its own."""

from uuid import UUID

from pgfs.model.operations import Operation
from pgfs.model.versions import first_version
from pgfs.store.log import rows
from pgfs.store.pg.database import Connection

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
    await _open(connection, workspace, (number, number, base, None), name, operation, writer, position)
    return number


async def continue_from(
    connection: Connection, workspace: int, branch: int, base: int, head: int, operation: Operation, writer: UUID
) -> int:
    """Call in a transaction that has locked the branch at `head`. Returns its new head."""
    number = await _next_number(connection, workspace)
    await _open(connection, workspace, (number, branch, base, head), None, operation, writer, None)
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
    name: str | None,
    operation: Operation,
    writer: UUID,
    position: int | None,
) -> None:
    version = operation.version = first_version(segment[0])
    tables = [make(workspace, [operation]) for make in (rows.operation_rows, rows.inode_rows, rows.entry_rows)]
    digest = rows.Batch._make((*tables, [], [])).digest(segment)
    function, more = ("open_segment_without", ", $12") if operation.entries else ("open_segment", "")
    await connection.execute(
        f"select pgfs_data.{function}(($1, $2, $3, $4, $5)::pgfs_data.segment, $6, $7, $8, $9, $10, $11{more})",
        workspace, *segment, name, writer, position or version, digest, *(tables if more else tables[:2]),
    )  # fmt: skip
