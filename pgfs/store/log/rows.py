"""Turns operations into rows of the history tables, and commits them as a batch. Columns are in the tables' order."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from pgfs.model import paths
from pgfs.model.clock import as_datetime
from pgfs.model.operations import Attributes, Operation
from pgfs.store.log import inode_states, runs
from pgfs.store.log.inode_states import Run
from pgfs.store.pg.database import Connection, Database, Row

Rows = list[tuple[Any, ...]]

MANY_CHUNKS = 16
_BULKY_BYTES = 1 << 20
STORE_CHUNK = """
    with added as (insert into pgfs_data.chunk values ($1, $2, $3) on conflict do nothing returning true)
    select pgfs_data.repair_chunks($1, array[($1, $2, $3, null, null, null, null, null, null)::pgfs_data.chunk])
    where not exists (select from added)
"""
"""As pgfs_data.store_chunks, for one chunk given as workspace, hash and data. It avoids copying the data into an array.
"""


def chunk_row(
    workspace: int, digest: bytes, data: object, base: bytes | None = None, patch: bytes | None = None
) -> tuple[Any, ...]:
    """For pgfs_data.store_chunks, which stores the patch in place of the data."""
    return workspace, digest, data, None, None, None, None, base, patch


class Batch(NamedTuple):
    """The rows that one transaction appends. Each list is sorted by its table's key."""

    operations: Rows
    inodes: Rows
    entries: Rows
    blocks: Rows
    chunks: Rows

    @property
    def is_bulky(self) -> bool:
        return len(self.chunks) > MANY_CHUNKS and sum(len(row[2]) for row in self.chunks) > _BULKY_BYTES

    def digest(self, segment: Sequence[int | None] = ()) -> bytes:
        """Leaves out the workspace's number, which differs between servers, and the chunks, whose hashes are in the
        slices.
        """
        others = ([row[1:] for row in table] for table in (self.inodes, self.entries, self.blocks))
        operations = list(map(runs.hashed, self.operations))
        return hashlib.sha256(msgspec.msgpack.encode([segment, operations, *others])).digest()

    async def commit(
        self, connection: Connection, workspace: int, branch: int, head: int, writer: UUID, position: int
    ) -> bool:
        """False unless the writer holds the lease and the branch is at `head`. A bulky batch needs a transaction."""
        chunks = self.chunks
        if self.is_bulky:
            # Row by row, the server works while the rest arrives, and on memory that is still in its cache.
            await connection.execute("select pgfs_data.keep_chunks($1)", workspace)
            await connection.executemany(STORE_CHUNK, [row[:3] for row in chunks if not row[-1]])
            chunks = [row for row in chunks if row[-1]]
        tables = self._replace(chunks=chunks)
        accepted: bool = await connection.fetchval(
            "select pgfs_data.commit_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
            workspace, branch, head, writer, position, self.digest(), *tables,
        )  # fmt: skip
        return accepted

    async def commit_if_free(
        self,
        database: Database,
        workspace: int,
        branch: int,
        head: int,
        writer: UUID,
        position: int,
        purges: int,
        is_unchecked: bool,
    ) -> bool:
        """For a writer without the lease. False if another holds it, or an expectation is out of date."""
        async with database.connection() as connection:
            accepted: bool = await connection.fetchval(
                "select pgfs_data.commit_if_free($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
                workspace, branch, head, writer, position, self.digest(), *self, purges, is_unchecked,
            )  # fmt: skip
        return accepted


def operation_rows(workspace: int, operations: list[Operation]) -> Rows:
    return [
        (
            workspace, op.caller.pid, op.version, as_datetime(op.at), op.inode, op.replaced, op.caller.step,
            op.attributes.size, op.attributes.mode, op.kind, op.change, paths.as_text(op.path),
            None if op.old_path is None else paths.as_text(op.old_path), op.caller.actor, op.caller.process,
            op.span, op.source, op.origin, op.detail, earlier,
        )
        for op, earlier in runs.joined(operations)
    ]  # fmt: skip


def entry_rows(workspace: int, operations: list[Operation]) -> Rows:
    keyed = sorted((directory, name, op.version, inode) for op in operations for directory, name, inode in op.entries)
    return [(workspace, directory, version, inode, name) for directory, name, version, inode in keyed]


def inode_rows(workspace: int, operations: list[Operation]) -> Rows:
    by_inode: dict[int, list[Run]] = {}
    for op in operations:
        for inode, state in op.states:
            if (own := by_inode.get(inode)) is None:
                by_inode[inode] = [[(op.version, state)]]
            elif own[-1][0][1].xattrs == state.xattrs:
                own[-1].append((op.version, state))
            else:
                own.append([(op.version, state)])
    return [inode_row(workspace, inode, run) for inode in sorted(by_inode) for run in by_inode[inode]]


def inode_row(workspace: int, inode: int, run: Run) -> tuple[Any, ...]:
    first, (last, a) = run[0][0], run[-1]
    return (
        workspace, a.mode, inode, first, last, a.uid, a.gid, a.size, a.allocated, a.generation, a.rdev,
        a.atime, a.mtime, a.ctime, a.atime_ns, a.mtime_ns, a.ctime_ns, a.nlink, a.target, a.xattrs,
        inode_states.pack(run),
    )  # fmt: skip


def states_of(row: Row) -> Run:
    """The run that inode_row() made the row of."""
    last = Attributes(*(row[field] for field in Attributes.__struct_fields__))
    return [*inode_states.unpack(row["version"], row["earlier"], last), (row["last_version"], last)]
