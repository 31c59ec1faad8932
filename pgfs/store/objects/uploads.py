"""Sends the new chunks of large files to the workspace's bucket, ahead of the rows that will use them."""

import time
from collections.abc import Mapping

from pgfs.errors import UnavailableError
from pgfs.model.objects import LEAST_THRESHOLD
from pgfs.model.operations import Operation
from pgfs.store.content import slices
from pgfs.store.content.chunks import intact_in_packs, lacking
from pgfs.store.content.ciphers import Buffer
from pgfs.store.log.rows import Batch
from pgfs.store.objects import buckets, packs, s3
from pgfs.store.pg.database import Connection, Database

_LEAST_PACK_BYTES = 64 << 10
"""Less than this stays in rows until gc gathers it, so that a small write and its fsync need no upload."""
_ATTEMPTS = 5
_ASKING_SECONDS = 1


async def offload(database: Database, workspace: int, chunks: Mapping[bytes, Buffer]) -> dict[bytes, Buffer]:
    """Takes them as rows would hold them, in their files' order. Returns those that are still to be stored in rows.

    That includes each that the workspace has, unless it is intact in a pack: storing it again repairs it.
    """
    for _ in range(_ATTEMPTS):
        if not (site := await buckets.load(database, workspace)) or site.threshold is None:
            return dict(chunks)
        absent = await lacking(database, workspace, chunks)
        if present := chunks.keys() - absent:
            intact = await intact_in_packs(database, workspace, present, site.is_encrypted)
            chunks = {digest: data for digest, data in chunks.items() if digest not in intact}
        new = {digest: data for digest, data in chunks.items() if digest in absent}
        if sum(map(len, new.values())) < _LEAST_PACK_BYTES:
            return dict(chunks)
        shares = packs.split_into_packs(new.items(), lambda chunk: len(chunk[1]))
        if all(await s3.run_concurrently(_store(database, workspace, site, dict(share)) for share in shares)):
            return {digest: data for digest, data in chunks.items() if digest not in new}
    raise UnavailableError("gc gave up an upload to object storage each time that it was under way.", "try again")


async def _store(
    database: Database, workspace: int, site: buckets.BucketLocation, chunks: Mapping[bytes, Buffer]
) -> bool:
    if not (sent := await packs.send(database, workspace, site, chunks)):
        return False
    async with database.transaction() as connection:
        if is_confirmed := await packs.confirm(connection, workspace, sent):
            # In order, so that two writers of the same chunks cannot deadlock.
            await connection.execute(
                f"insert into pgfs_data.chunk (workspace, {packs.PLACE})"
                f" select $1, * from {packs.SENT} order by hash on conflict do nothing",
                workspace, *sent.columns,
            )  # fmt: skip
    return is_confirmed


class Uploader:
    """Serves one mount's batches. Without a bucket it asks the database at most once a second, and only in bulk."""

    def __init__(self, database: Database, workspace: int) -> None:
        self._database, self._workspace = database, workspace
        self._ask_at = 0.0
        self._packed: set[bytes] = set()
        """Those of the last batch's chunks that were sent, or found intact in the bucket."""

    async def send(self, batch: Batch, operations: list[Operation]) -> bool:
        """True if it looked for the batch's chunks in the workspace. Then commit only what `rest` leaves."""
        if time.monotonic() < self._ask_at or sum(len(row[2]) for row in batch.chunks) < _LEAST_PACK_BYTES:
            return False
        sizes = {op.inode: op.attributes.size for op in operations if op.data}
        if max(sizes.values(), default=0) < LEAST_THRESHOLD:
            return False
        if not (site := await buckets.load(self._database, self._workspace)) or site.threshold is None:
            self._ask_at = time.monotonic() + _ASKING_SECONDS
            return False
        stored = {row[1]: row[2] for row in batch.chunks}
        large = {
            part.chunk: stored[part.chunk]
            for _, _, inode, _, _, version, packed in batch.blocks
            if sizes.get(inode, 0) >= site.threshold
            for part in slices.unpack(version, packed)
            if part.chunk in stored
        }
        if large:
            self._packed = large.keys() - await offload(self._database, self._workspace, large)
        return bool(large)

    async def rest(self, connection: Connection, batch: Batch) -> Batch:
        """Call in the batch's transaction. What gc has removed since it was sent goes into rows after all."""
        await connection.execute("select pgfs_data.keep_chunks($1)", self._workspace)
        packed = self._packed - await lacking(connection, self._workspace, self._packed)
        return batch._replace(chunks=[row for row in batch.chunks if row[1] not in packed])
