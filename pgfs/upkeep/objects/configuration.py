"""Turns a workspace's object storage on and off, and changes it."""

import asyncio
import uuid
from collections.abc import Callable

from pgfs.errors import DamageError, PgfsError, RefusedError, UsageError
from pgfs.model import objects
from pgfs.model.objects import Bucket, Objects
from pgfs.store import upkeep_locks
from pgfs.store.objects import buckets, s3
from pgfs.store.objects.buckets import BucketLocation
from pgfs.store.pg.database import Database
from pgfs.store.private_server.disk_space import on_disk
from pgfs.upkeep.objects import inventory, object_deletion, object_gc
from pgfs.upkeep.objects.inventory import Inventory, Note
from pgfs.upkeep.objects.repack import Repacker

_STORED = "select origin, id, size from pgfs_data.pack where workspace = $1 and state = 'stored'"


async def describe(database: Database, workspace: int) -> Objects:
    """Asks only the database, not the bucket."""
    if not (known := await inventory.load(database, workspace)):
        return Objects()
    site, packs = known.site, [pack for pack in known.packs if pack.state in ("stored", "dead")]
    size, used = sum(pack.size for pack in packs), sum(pack.used for pack in packs)
    inherited = len(known.inherited) if known.origins else 0  # a standby has no origin
    return Objects(
        site.url, site.endpoint, site.region, site.threshold, known.folder, len(packs), size, size - used, inherited
    )


async def tried(bucket: Bucket, folder: uuid.UUID | None = None) -> BucketLocation:
    """Resolves a bucket's settings, and raises unless this machine can use the bucket."""
    bucket = objects.checked(bucket)
    endpoint, region = await asyncio.to_thread(s3.configured, bucket.endpoint, bucket.region)
    bucket = objects.checked(Bucket(bucket.url, endpoint, region, bucket.threshold))
    site = BucketLocation(
        bucket.url, bucket.endpoint, bucket.region, int(bucket.threshold), folder or uuid.uuid4(), False
    )
    await buckets.probe(site)
    return site


async def save(database: Database, workspace: int, site: BucketLocation, old: BucketLocation | None) -> None:
    """A new location is accepted only if it has every object of the old one."""
    has_moved = old is not None and (old.url, old.endpoint) != (site.url, site.endpoint)
    listed = await site.store.sizes(site.prefix) if has_moved else {}
    async with database.transaction() as connection:
        await upkeep_locks.take(connection, upkeep_locks.CHUNKS, workspace)
        if await buckets.load(connection, workspace) != old:
            raise PgfsError("The workspace's object storage was changed meanwhile.", "try again")
        if has_moved:
            await object_deletion.give_up_uploads(connection, workspace)
            stored = await connection.fetch(_STORED, workspace)
            if count := sum(listed.get(site.key(origin, pack)) != size for origin, pack, size in stored):
                raise PgfsError(
                    f"{site.url_of(site.prefix)} lacks {count:,} of the workspace's objects, so nothing was changed.",
                    "copy the workspace's folder there first; or run pgfs objects off, and then this again",
                )
        await connection.execute(
            "insert into pgfs_data.bucket values ($1, $2, $3, $4, $5, $6) on conflict (workspace)"
            " do update set (url, endpoint, region, threshold) = ($2, $3, $4, $5)",
            workspace, *site[:5],
        )  # fmt: skip


async def turn_off(
    database: Database, workspace: int, gives_up: bool, progress: Callable[[str], None]
) -> tuple[int, list[Note]]:
    """Moves all content back into PostgreSQL. Returns its size, and notes.

    With `gives_up`, chunks that are missing or damaged are dropped instead of causing an error.
    """
    async with database.transaction() as connection:
        await upkeep_locks.take(connection, upkeep_locks.CHUNKS, workspace)
        await connection.execute("update pgfs_data.bucket set threshold = null where workspace = $1", workspace)
        await object_deletion.give_up_uploads(connection, workspace)
    if not (known := await inventory.load(database, workspace)):
        return 0, []
    repacker = Repacker(database, workspace, known.site, progress)
    if database.disk and (size := sum(pack.used for pack in known.packs)):
        database.disk.require(on_disk(size), "Bringing the content back")
    await repacker.bring_back([pack for pack in known.packs if pack.used])
    if repacker.damaged and not gives_up:
        raise DamageError(
            f"{len(repacker.damaged):,} chunks in {known.folder} are missing or damaged."
            " The rest is back in PostgreSQL.",
            "pgfs check names their objects and files; put those objects back, or give them up with --force",
        )
    async with upkeep_locks.transaction(database, workspace) as connection:
        await connection.execute(
            "delete from pgfs_data.chunk where workspace = $1 and hash = any($2) and pack is not null",
            workspace, repacker.damaged,
        )  # fmt: skip
    collector = object_gc.ObjectCollector(database, workspace, progress)
    try:
        await collector.run()
    except object_deletion.ForeignObjectsError as error:
        await object_gc.forget(database, known)
        collector.notes.append(Note(error.cause, "if no other database does, delete that folder"))
    except PgfsError as error:
        collector.notes.append(
            Note(f"All content is back in PostgreSQL, but its objects stay. {error.cause}", error.hint)
        )
    return repacker.moved, collector.notes


async def claim(database: Database, workspace: int) -> None:
    """Lets this database delete all objects that it refers to. Unknown objects beside those count as unused."""
    await database.fetch(
        """
        update pgfs_data.bucket b
        set claimed_by = pgfs_data.origin(),
            claimed = array(select unnest(b.claimed) union select origin from pgfs_data.pack where workspace = $1)
        where workspace = $1
        """,
        workspace,
    )
    known = await required(database, workspace)
    listed = await known.site.store.sizes(known.site.prefix)
    for key in known.foreign_objects(listed):
        await database.fetch(
            "insert into pgfs_data.pack (workspace, size, origin, id, state) values ($1, $2, $3, $4, 'dead')"
            " on conflict do nothing",
            workspace, listed[key], *known.parse(key) or (),
        )  # fmt: skip


async def required(database: Database, workspace: int) -> Inventory:
    if not (known := await inventory.load(database, workspace)):
        raise UsageError("The workspace has no object storage.", "pgfs objects set s3://BUCKET/PREFIX")
    return known


async def require_owner(database: Database) -> None:
    if await database.value("select pgfs_data.is_tenant()"):
        raise RefusedError("No token may change a workspace's object storage.", "connect as the database's owner")
