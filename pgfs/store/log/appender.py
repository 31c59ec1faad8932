"""Appends an edit to a branch in one transaction, under a lease that is free, or borrowed from its holder."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple
from uuid import UUID

from pgfs.errors import PgfsError, ThinnedError
from pgfs.model.branches import Branch
from pgfs.model.clock import as_microseconds
from pgfs.model.edits import Loan
from pgfs.model.operations import Operation
from pgfs.model.versions import View, tip_of
from pgfs.store.content import chunks, keyring, slices
from pgfs.store.content.ciphers import Buffer
from pgfs.store.content.file_content import Body
from pgfs.store.log import operation_clock, rows, segments
from pgfs.store.pg.database import Connection, Database
from pgfs.store.private_server import checkpoint_pacing
from pgfs.store.workspaces import Head

_ROWS_PER_BATCH, _CHUNKS_PER_QUERY = 5000, 50_000

Bodies = Mapping[tuple[int, int], Body]
"""The new content of files, by inode and generation."""


class Base(NamedTuple):
    """What an edit that is drafted now builds on, and what it must know of the branch."""

    view: View
    head_at: int
    purges: int
    is_free: bool
    """Nobody holds the lease, so no writes wait in a queue."""
    has_rules: bool
    """The workspace has a policy or a quota."""


async def base(database: Database, branch: Branch) -> Base:
    """Also refuses a token that may not write."""
    row = await database.row(
        """
        select pgfs_data.view_of($1, b.head), b.head_at,
               (select count(*) from pgfs_data.seal where workspace = $1 and kind = 'purge'),
               b.lease_holder is null, pgfs_data.has_rules($1), coalesce(b.deleted_at, w.deleted_at),
               case when pgfs_data.is_tenant() then pgfs_data.require($1, 'write') end
        from pgfs_data.branch b, pgfs_data.workspace w where b.workspace = $1 and b.id = $2 and w.id = $1
        """,
        branch.workspace_id, branch.id,
    )  # fmt: skip
    if row is None or row[5]:
        raise PgfsError(f"{branch} was deleted.", "pgfs branches")
    return Base(row[0], as_microseconds(row[1]), *row[2:5])


def is_small(operations: list[Operation], bodies: Bodies, new: Mapping[bytes, Buffer]) -> bool:
    """Whether append_if_free() can take the edit: it fits one batch, and brings all its chunks."""
    blocks = [parts for body in bodies.values() for parts in body.values()]
    return len(operations) + len(blocks) < _ROWS_PER_BATCH - 1 and all(p.chunk in new for ps in blocks for p in ps)


async def append_if_free(
    database: Database,
    branch: Branch,
    base: Base,
    writer: UUID,
    operations: list[Operation],
    bodies: Bodies,
    new: Mapping[bytes, Buffer],
) -> int | None:
    """Takes one round trip. Returns the new head, or None if `base` no longer holds. Safe to repeat."""
    workspace, head = branch.workspace_id, tip_of(base.view)
    _number(operations, head, base.head_at)
    ((batch, _, last),) = _batches(workspace, operations, bodies)
    cipher = await keyring.cipher(database, workspace)
    batch = batch._replace(chunks=[rows.chunk_row(workspace, key, cipher.encode(key, new[key])) for key in sorted(new)])
    expected = base.purges, not base.has_rules
    return last if await batch.commit_if_free(database, workspace, branch.id, head, writer, last, *expected) else None


async def lend(database: Database, branch: Branch, writer: UUID) -> Loan:
    """Lends the writer's lease. The new epoch invalidates all earlier loans."""
    row = await database.row(
        "update pgfs_data.branch set lease_epoch = lease_epoch + 1"
        " where workspace = $1 and id = $2 and lease_holder = $3 returning lease_epoch, head, head_at",
        branch.workspace_id, branch.id, writer,
    )  # fmt: skip
    if row is None:
        raise PgfsError(f"Another writer has taken over {branch}, so nothing was changed.", "run the command again")
    return Loan(writer, row[0], row[1], as_microseconds(row[2]))


async def reclaim(database: Database, branch: Branch, loan: Loan) -> Head:
    """Ends a loan, after waiting for any commit in progress. Returns the head that the borrower reached."""
    async with database.transaction() as connection:
        await connection.execute(
            "update pgfs_data.branch set lease_epoch = lease_epoch + 1"
            " where workspace = $1 and id = $2 and lease_holder = $3",
            branch.workspace_id, branch.id, loan.writer,
        )  # fmt: skip
        version = await _reached(connection, loan)
        at = await connection.fetchval("select at from pgfs_data.log_at($1, $2)", branch.workspace_id, version)
    return Head(version, at)


async def append(
    database: Database,
    branch: Branch,
    loan: Loan,
    operations: list[Operation],
    bodies: Bodies,
    progress: Callable[[], None],
) -> int:
    """Returns the new head. Safe to repeat when the reply was lost."""
    workspace = branch.workspace_id
    _number(operations, loan.head, loan.head_at)
    async with _locked(database, branch, loan) as (connection, is_done):
        if not is_done:
            await _hold(connection, workspace, operations[0].source, bodies)
        batches = iter(()) if is_done else _batches(workspace, operations, bodies)
        following = next(batches, None)
        while following:
            (batch, first, last), building = following, asyncio.ensure_future(asyncio.to_thread(next, batches, None))
            try:
                is_accepted = await batch.commit(connection, workspace, branch.id, first - 1, loan.writer, last)
            finally:
                following = await building
            if not is_accepted:
                raise _loan_ended(branch)
            progress()
            await checkpoint_pacing.pace(connection, database.disk)
    return operations[-1].version


async def return_to(database: Database, branch: Branch, loan: Loan, version: int, operation: Operation) -> int:
    """Starts a segment from an earlier version, as a rollback does. Returns the new head. Safe to repeat."""
    operation_clock.stamp(loan.head_at).apply(operation)
    async with _locked(database, branch, loan) as (connection, is_done):
        if is_done:
            return await _reached(connection, loan)
        return await segments.continue_from(
            connection, branch.workspace_id, branch.id, version, loan.head, operation, loan.writer
        )


def _number(operations: list[Operation], head: int, head_at: int) -> None:
    dated = operation_clock.stamp(head_at)
    for version, operation in enumerate(operations, head + 1):
        operation.version, operation.at = version, dated.at
    dated.apply(operations[0])


@asynccontextmanager
async def _locked(database: Database, branch: Branch, loan: Loan) -> AsyncIterator[tuple[Connection, bool]]:
    """Yields a transaction that has locked the branch, and whether an earlier attempt has already committed."""
    async with database.transaction() as connection:
        row = await connection.fetchrow(
            "select head, lease_holder, lease_epoch from pgfs_data.branch where workspace = $1 and id = $2 for update",
            branch.workspace_id, branch.id,
        )  # fmt: skip
        if row is None or tuple(row[1:]) != (loan.writer, loan.epoch):
            raise _loan_ended(branch)
        yield connection, row[0] != loan.head


async def _hold(connection: Connection, workspace: int, source: int | None, bodies: Bodies) -> None:
    """Checks that gc has not removed what the edit needs since it was drafted, and keeps gc off until the commit."""
    await connection.execute(
        "select pgfs_data.keep_chunks($1), (select pgfs_data.hold($1, $2, false) where $2::bigint is not null)",
        workspace, source,
    )  # fmt: skip
    needed = sorted({part.chunk for body in bodies.values() for parts in body.values() for part in parts})
    for first in range(0, len(needed), _CHUNKS_PER_QUERY):
        if await chunks.lacking(connection, workspace, needed[first : first + _CHUNKS_PER_QUERY]):
            raise ThinnedError(
                "Content that this needs is no longer stored, so nothing was changed.",
                "if gc or purge has just run, try again; else run pgfs check",
            )


async def _reached(connection: Connection, loan: Loan) -> int:
    last = await connection.fetchval(
        "select last_version from pgfs_data.batch where writer = $1 order by position desc, last_version desc limit 1",
        loan.writer,
    )
    return max(loan.head, int(last or 0))


def _batches(workspace: int, operations: list[Operation], bodies: Bodies) -> Iterator[tuple[rows.Batch, int, int]]:
    """Yields each batch with its first and last version."""
    part: list[Operation] = []
    blocks: rows.Rows = []
    for op in operations:
        part.append(op)
        if op.kind in ("create", "write"):
            file = op.inode, op.attributes.generation
            blocks += [
                (workspace, 0, *file, block, op.version, slices.pack_as_one(parts))
                for block, parts in bodies[file].items()
            ]
        if len(part) + len(blocks) >= _ROWS_PER_BATCH or op is operations[-1]:
            tables = (make(workspace, part) for make in (rows.operation_rows, rows.inode_rows, rows.entry_rows))
            yield rows.Batch._make((*tables, sorted(blocks), [])), part[0].version, op.version
            part, blocks = [], []


def _loan_ended(branch: Branch) -> PgfsError:
    return PgfsError(
        f"The lease on {branch} ended before the change was confirmed.",
        "pgfs log shows whether it was made; if not, run the command again",
    )
