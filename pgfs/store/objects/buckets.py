"""A workspace's object storage setting: where its objects are, and how they are named."""

import contextlib
import os
import uuid
from collections.abc import AsyncIterator
from typing import NamedTuple
from uuid import UUID

from pgfs.errors import PgfsError
from pgfs.store.objects import s3
from pgfs.store.pg.database import Connection, Database
from pgfs.store.pg.snapshots import Snapshot

OBJECTS_LOCK = 1885824630
"""An advisory lock for each workspace. Holding it shared keeps the workspace's objects from being deleted."""
TRIAL = "trial-"
"""The names of the objects that probe() writes start with this."""
COLUMNS = "b.url, b.endpoint, b.region, b.threshold, b.folder, pgfs_data.is_encrypted(b.workspace)"


class BucketLocation(NamedTuple):
    """A workspace's row in `bucket`. COLUMNS selects its fields."""

    url: str
    endpoint: str | None
    region: str | None
    threshold: int | None
    """Files of at least this size go to the bucket. None if no new content goes there."""
    folder: UUID
    is_encrypted: bool

    @property
    def store(self) -> s3.S3Bucket:
        return s3.store(self.url.split("/")[2], self.endpoint, self.region)

    @property
    def prefix(self) -> str:
        """The start of the keys of all the workspace's objects."""
        return "/".join([*self.url.split("/")[3:], self.folder.hex, ""])

    def trial_key(self) -> str:
        return f"{self.prefix}{TRIAL}{uuid.uuid4().hex}"

    def key(self, origin: UUID, pack: UUID) -> str:
        return f"{self.prefix}{origin.hex}/{pack.hex}"

    def url_of(self, key: str) -> str:
        return f"s3://{self.url.split('/')[2]}/{key}"


async def load(source: Database | Connection, workspace: int) -> BucketLocation | None:
    rows = await source.fetch(f"select {COLUMNS} from pgfs_data.bucket b where workspace = $1", workspace)
    return BucketLocation(*rows[0]) if rows else None


async def probe(location: BucketLocation) -> None:
    """Raises unless a test object can be written, read in part, listed and deleted."""
    store, key, data = location.store, location.trial_key(), os.urandom(64)
    await store.put(key, data)
    try:
        works = await store.get(key, 8, 24) == data[8:24] and (await store.sizes(key)).get(key) == len(data)
    except PgfsError:
        with contextlib.suppress(PgfsError):
            await store.delete(key)
        raise
    await store.delete(key)
    if not works:
        raise PgfsError(
            f"{location.url} did not return a test object that was just written to it.",
            "use object storage that supports range requests, and lists new objects at once",
        )


@contextlib.asynccontextmanager
async def keeping_objects(database: Database, workspace: int) -> AsyncIterator[None]:
    """Keeps the workspace's objects from being deleted during the block.

    Enter it before taking a snapshot. The snapshot goes on reading the old packs, even if gc moves their chunks.
    """
    if not await load(database, workspace):
        yield
        return
    holder = Snapshot(database.dsn, read_only=True)
    try:
        await holder.begin()
        await holder.fetch("select pg_advisory_xact_lock_shared($1, $2)", OBJECTS_LOCK, workspace)
        yield
    finally:
        await holder.close()
