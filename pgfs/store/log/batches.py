"""Commits a spool's operations to the database in batches, in order and exactly once."""

import asyncio
import logging
import random
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pgfs.errors import DamageError
from pgfs.model.clock import as_datetime, as_microseconds
from pgfs.model.operations import ROOT, Operation
from pgfs.model.versions import View, advanced, segment_of, spell, tip_of
from pgfs.store.content import keyring
from pgfs.store.content.batch_content import ChunkedBatch, ContentWriter
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.patches import Patcher
from pgfs.store.log import leases, rows, segments
from pgfs.store.log.operations import exists, has_committed
from pgfs.store.log.spool import SpoolReader, last_discarded, time_before
from pgfs.store.log.spool_label import SpoolLabel
from pgfs.store.objects.uploads import Uploader
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

log = logging.getLogger(__name__)

_REMOVALS_PER_CHECKPOINT = 100
_MOST_OPERATIONS = 20_000
AFTER_MISSING_HISTORY = "copy out what you need, run pgfs unmount --force on the mount, and mount it again"


def missing_history(version: int) -> str:
    return (
        f"History is missing: the database no longer has {spell(version)}, which it had committed."
        " A standby that was behind may have taken over."
    )


class StrandedError(DamageError):
    """A spool continues from a version that the database does not have."""


class _Read(NamedTuple):
    operations: list[Operation]
    """Their versions are those that they get in the database."""
    position: int
    """The last operation's version in the spool."""
    chunked: ChunkedBatch


def _read(cipher: Cipher, reader: SpoolReader, most: int, through: int, shift: int) -> _Read | None:
    if not (operations := reader.read(most, through)):
        return None
    for operation in operations if shift else ():
        operation.version += shift
    return _Read(operations, operations[-1].version - shift, ChunkedBatch(cipher, operations))


def _read_ahead(
    cipher: Cipher, reader: SpoolReader, most: int, through: int, shift: int
) -> "asyncio.Future[_Read | None]":
    """Reads, chunks and hashes the next batch in a thread, while the server commits the current one."""
    future = asyncio.get_running_loop().run_in_executor(None, _read, cipher, reader, most, through, shift)
    future.add_done_callback(lambda _: future.cancelled() or future.exception())  # it may never be awaited
    return future


class BatchWriter:
    """Commits one spool. After any failure it asks the database how far it got, so no batch is lost or repeated.

    If another writer has changed the branch meanwhile, the rest of the spool goes to a new rescue branch.
    """

    def __init__(self, database: Database, spool: Path, label: SpoolLabel) -> None:
        self._database = database
        self._spool = spool
        self._label = label
        self._workspace = label.branch.workspace_id
        self._trees = Trees(database, self._workspace)
        self._uploader = Uploader(database, self._workspace)
        self._patcher = Patcher(database, self._workspace)
        self._reader: SpoolReader | None = None
        self._ahead: asyncio.Future[_Read | None] | None = None
        self._view: View = ()
        self._most = _MOST_OPERATIONS
        self._branch = label.branch.id
        self._shift = 0
        """Added to a version in the spool to get the version in the database. It is 0 except on a rescue branch."""
        self.committed = label.head
        """The last of the spool's own versions that is in the database."""
        self.rescue_branch: str | None = None
        """The branch that the operations go to, once the lease has been lost."""

    async def commit_next(self, through: int = sys.maxsize) -> bool:
        """Commits one batch up to a version, or returns False if none is waiting. After a failure, call it again."""
        cipher = await keyring.cipher(self._database, self._workspace)
        reader, self._reader = self._reader or await self._resume(), None
        ahead, self._ahead = self._ahead, None
        batch = (await ahead if ahead else None) or _read(cipher, reader, self._most, through, self._shift)
        if not batch and reader.unread_bytes():
            # An edit may have taken the versions in between.
            reader = await self._resume()
            batch = _read(cipher, reader, self._most, through, self._shift)
        if batch:
            # Halved until the commit succeeds, so that a batch too large for a slow link is not retried for ever.
            most, self._most = self._most, max(len(batch.operations) // 2, 1)
            is_large = len(batch.chunked.chunks) > rows.MANY_CHUNKS
            ahead = _read_ahead(cipher, reader, most, through, self._shift) if is_large else None
            if not await self._commit(batch):
                await self._rescue(batch.operations[0])
                return True
            self.committed, self._most, self._ahead = batch.position, min(most * 2, _MOST_OPERATIONS), ahead
            reader.discard(batch.position)
        self._reader = reader
        return batch is not None

    def doubt(self) -> None:
        """Makes the next commit_next() ask the database what it has."""
        self._reader = self._ahead = None

    def unread_bytes(self) -> int:
        assert self._reader is not None
        return self._reader.unread_bytes()

    async def _resume(self) -> SpoolReader:
        """Asks the database how far this spool has got: the reply to a commit may have been lost."""
        last = await self._database.row(
            """
            select t.position, t.last_version - t.position, b.id, b.name
            from (select * from pgfs_data.batch where writer = $1 order by position desc, last_version desc limit 1) t
            join pgfs_data.segment s on s.workspace = t.workspace and s.number = pgfs_data.segment_of(t.last_version)
            join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch
            """,
            self._label.writer,
        )
        position, self._shift, self._branch, name = last or (self._label.head, 0, self._label.branch.id, None)
        if position < self.committed:
            raise self._history_is_missing(self.committed)
        if (discarded := last_discarded(self._spool)) > position:
            raise self._history_is_missing(discarded)
        self.committed = position
        self.rescue_branch = name if self._shift else None
        self._view = ()
        return SpoolReader(self._spool, position)

    async def _commit(self, read: _Read) -> bool:
        operations, position, chunked = read
        head = operations[0].version - 1
        if self._view and segment_of(head) == segment_of(tip_of(self._view)):
            self._view = advanced(self._view, head)
        else:
            if not self._view:
                await self._require_continuity(head)
            self._view = await self._trees.view(head)
            self._contents = ContentWriter(self._database, self._workspace, self._patcher)
        batch = rows.Batch(
            rows.operation_rows(self._workspace, operations),
            rows.inode_rows(self._workspace, operations),
            rows.entry_rows(self._workspace, operations),
            *await self._contents.rows(self._view, operations, chunked),
        )
        is_sent = await self._uploader.send(batch, operations)
        opening = self._database.transaction if is_sent or batch.is_bulky else self._database.connection
        async with opening() as connection:
            batch = await self._uploader.rest(connection, batch) if is_sent else batch
            accepted = await batch.commit(connection, self._workspace, self._branch, head, self._label.writer, position)
        if accepted:
            await self._checkpoint(operations)
        return accepted

    async def _require_continuity(self, head: int) -> None:
        if not await exists(self._database, self._workspace, head):
            raise self._history_is_missing(head)

    async def _checkpoint(self, operations: list[Operation]) -> None:
        removals = Counter(directory for op in operations for directory, _, inode in op.entries if inode is None)
        # Chosen at random, since a count of removals would be lost at each new mount.
        if due := [d for d, count in removals.items() if random.randrange(_REMOVALS_PER_CHECKPOINT) < count]:
            await self._database.fetch(
                "select pgfs_data.checkpoint_if_wasteful($1, directory, $3) from unnest($2::bigint[]) directory",
                self._workspace, due, operations[-1].version,
            )  # fmt: skip

    async def _rescue(self, first: Operation) -> None:
        """Handles a refused commit by starting a rescue branch.

        It starts none if an earlier attempt did commit, or if the other writer changed nothing and the lease is free.
        """
        base, position, writer = first.version - 1, first.version - 1 - self._shift, self._label.writer
        base_at = as_datetime(time_before(self._spool, position + 1))
        if not self._shift and not await has_committed(self._database, self._workspace, base, base_at):
            raise self._history_is_missing(base)
        root = (await self._trees.attributes(self._view, [ROOT]))[ROOT]
        async with self._database.transaction() as connection:
            head = await connection.fetchval(
                "select head from pgfs_data.branch where workspace = $1 and id = $2 for update",
                self._workspace,
                self._branch,
            )
            if await connection.fetchval(
                "select true from pgfs_data.batch where writer = $1 and (position, last_version) > ($2, $3) limit 1",
                writer, position, base,
            ):  # fmt: skip
                return
            if head == base and await leases.try_acquire(connection, self._workspace, self._branch, writer):
                return
            name = f"rescue-{writer.hex[:8]}-{segment_of(base)}"
            at = as_microseconds(base_at) if first.detail else first.at - 1  # times fall only at a change of clock
            operation = Operation("rescue", first.caller, ROOT, b"/", root, at=at)
            branch = await segments.start_branch(connection, self._workspace, name, base, operation, writer, position)
            await leases.try_acquire(connection, self._workspace, branch, writer)
        log.error("another writer took over %s; the queue goes to branch %s", self._label.branch, name)

    def _history_is_missing(self, version: int) -> StrandedError:
        return StrandedError(missing_history(version), AFTER_MISSING_HISTORY)
