"""Starts segments, and answers questions about them. A segment's first operation is a batch of its own."""

from uuid import UUID

from pgfs.model.operations import Operation
from pgfs.model.versions import first_version
from pgfs.store.log import rows
from pgfs.store.pg.database import Connection, Database

FIRST_CHAIN = bytes(32)
SEGMENT_END = """
    (select max(last_version) from pgfs_data.batch
     where workspace = $1 and last_version < pgfs_data.first_version(s.number + 1))
"""
"""An SQL expression for the last version of segment `s` in workspace $1."""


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


async def continued_by(connection: Connection, workspace: int, branch: int, head: int, writer: UUID) -> int | None:
    """What continue_from() returned, if this writer has committed it for that head. For when the reply was lost."""
    first: int | None = await connection.fetchval(
        """
        select b.last_version from pgfs_data.segment s
        join pgfs_data.batch b on b.workspace = $1 and b.last_version = pgfs_data.first_version(s.number)
        where s.workspace = $1 and s.branch = $2 and s.replaced = $3 and b.writer = $4
        """,
        workspace, branch, head, writer,
    )  # fmt: skip
    return first


async def bases_with_removals(database: Database, workspace: int, starts: list[int]) -> list[int]:
    """Given the first versions of segments, the bases of those that begin by removing thinned files."""
    rows = await database.fetch(
        "select s.base from unnest($2::bigint[]) start"
        " join pgfs_data.segment s on s.workspace = $1 and s.number = pgfs_data.segment_of(start)"
        " where exists (select from pgfs_data.inode_version"
        "               where workspace::bigint = $1 and last_version = start and nlink = 0 offset 0)",
        workspace, starts,
    )  # fmt: skip
    return [row[0] for row in rows]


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
    # gc also marks a tree as partly thinned whose lost content was all overwritten. This function tells those apart.
    is_partial = operation.entries or await connection.fetchval(
        "select pgfs_data.is_thinned($1, $2, true)", workspace, segment[2]
    )
    function, more = ("open_segment_without", ", $12") if is_partial else ("open_segment", "")
    await connection.execute(
        f"select pgfs_data.{function}(($1, $2, $3, $4, $5)::pgfs_data.segment, $6, $7, $8, $9, $10, $11{more})",
        workspace, *segment, name, writer, position or version, digest, *(tables if more else tables[:2]),
    )  # fmt: skip
