"""Uploads the new chunks of large files to the workspace's bucket, before the rows that refer to them are committed."""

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
"""Less than this is stored in rows until gc packs it, so that the commit of a small write needs no upload."""
_ATTEMPTS = 5
_RECHECK_SECONDS = 1


async def offload(database: Database, workspace: int, chunks: Mapping[bytes, Buffer]) -> dict[bytes, Buffer]:
    """Uploads the new chunks, and returns those that the caller must still store in rows.

    Pass them encoded, in the order of their files. The result also includes each chunk that the workspace already has,
    unless it is intact in a pack, because storing a chunk again repairs it if it is damaged.
    """
    for _ in range(_ATTEMPTS):
        if not (location := await buckets.load(database, workspace)) or location.threshold is None:
            return dict(chunks)
        absent = await lacking(database, workspace, chunks)
        if present := chunks.keys() - absent:
            intact = await intact_in_packs(database, workspace, present, location.is_encrypted)
            chunks = {digest: data for digest, data in chunks.items() if digest not in intact}
        new = {digest: data for digest, data in chunks.items() if digest in absent}
        if sum(map(len, new.values())) < _LEAST_PACK_BYTES:
            return dict(chunks)
        groups = packs.split_into_packs(new.items(), lambda chunk: len(chunk[1]))
        if all(await s3.run_concurrently(_store(database, workspace, location, dict(group)) for group in groups)):
            return {digest: data for digest, data in chunks.items() if digest not in new}
    raise UnavailableError(f"gc cancelled an upload to object storage {_ATTEMPTS} times in a row.", "try again")


async def _store(
    database: Database, workspace: int, location: buckets.BucketLocation, chunks: Mapping[bytes, Buffer]
) -> bool:
    """Uploads one pack, and inserts its chunks' rows. Returns False if the upload must be repeated."""
    if not (sent := await packs.send(database, workspace, location, chunks)):
        return False
    async with database.transaction() as connection:
        if is_confirmed := await packs.confirm(connection, workspace, sent):
            # Insert in hash order, so that two writers of the same chunks cannot deadlock.
            await connection.execute(
                f"insert into pgfs_data.chunk (workspace, {packs.PLACE})"
                f" select $1, * from {packs.SENT} order by hash on conflict do nothing",
                workspace, *sent.columns,
            )  # fmt: skip
    return is_confirmed


class Uploader:
    """Uploads the chunks of one mount's batches.

    For a workspace without a bucket it costs little: it rereads the setting at most once a second, and only for a batch
    with much new content.
    """

    def __init__(self, database: Database, workspace: int) -> None:
        self._database, self._workspace = database, workspace
        self._recheck_at = 0.0
        self._packed: set[bytes] = set()
        """The chunks of the last batch that were uploaded, or found intact in the bucket."""

    async def send(self, batch: Batch, operations: list[Operation]) -> bool:
        """Uploads the batch's chunks of large files. If it returns True, commit the batch that rest() returns."""
        if time.monotonic() < self._recheck_at or sum(len(row[2]) for row in batch.chunks) < _LEAST_PACK_BYTES:
            return False
        sizes = {op.inode: op.attributes.size for op in operations if op.data}
        if max(sizes.values(), default=0) < LEAST_THRESHOLD:
            return False
        if not (location := await buckets.load(self._database, self._workspace)) or location.threshold is None:
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS
            return False
        stored = {row[1]: row[2] for row in batch.chunks}
        large = {
            part.chunk: stored[part.chunk]
            for _, _, inode, _, _, version, packed in batch.blocks
            if sizes.get(inode, 0) >= location.threshold
            for part in slices.unpack(version, packed)
            if part.chunk in stored
        }
        if large:
            self._packed = large.keys() - await offload(self._database, self._workspace, large)
        return bool(large)

    async def rest(self, connection: Connection, batch: Batch) -> Batch:
        """Returns the batch without the chunks that are in packs. Call it in the batch's transaction.

        A chunk that gc has removed since its upload stays in the batch, and is stored in a row.
        """
        await connection.execute("select pgfs_data.keep_chunks($1)", self._workspace)
        packed = self._packed - await lacking(connection, self._workspace, self._packed)
        return batch._replace(chunks=[row for row in batch.chunks if row[1] not in packed])
