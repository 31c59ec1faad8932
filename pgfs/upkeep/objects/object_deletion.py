"""Deletes objects. A pack is first marked as dead in the database, after which no writer can confirm its upload."""

from datetime import timedelta

from pgfs.errors import PgfsError, RefusedError
from pgfs.store.objects import s3
from pgfs.store.objects.buckets import OBJECTS_LOCK, BucketLocation
from pgfs.store.pg.database import Connection, Database
from pgfs.upkeep.objects import inventory
from pgfs.upkeep.objects.inventory import Inventory, Note

_REPLICA_GRACE = timedelta(hours=1)
"""A replica may still read a dead pack, or be promoted before it learns that the pack is dead."""
_REMEMBERED = timedelta(days=1)
"""How long a deleted pack's row stays: its abandoned upload may still arrive, and must not look foreign."""
_MARK_DEAD = "update pgfs_data.pack p set state = 'dead', changed_at = clock_timestamp() where workspace = $1"


class ForeignObjectsError(PgfsError):
    def __init__(self, known: Inventory, count: int) -> None:
        super().__init__(
            f"This database did not write {count:,} of the objects in {known.folder}, so it deletes nothing there:"
            " a copy of it may use them.",
            "if no other database does, run pgfs objects claim",
        )


async def give_up_uploads(source: Database | Connection, workspace: int) -> None:
    """Marks unfinished uploads as dead. A writer that is still uploading one starts again."""
    await source.fetch(f"{_MARK_DEAD} and state = 'announced'", workspace)


async def sweep(database: Database, known: Inventory, spares_replicas: bool) -> tuple[int, int, int]:
    """Deletes unused packs. Returns their number, their size, and how many others it left for replicas."""
    workspace, site = known.workspace, known.site
    await give_up_uploads(database, workspace)
    # A separate statement: the one above could wait for a writer's confirmation, and then not see that writer's chunks.
    await database.fetch(
        f"{_MARK_DEAD} and state = 'stored'"
        " and (select true from pgfs_data.chunk c where c.pack = p.id and c.workspace + 0 = $1 limit 1) is null",
        workspace,
    )
    listed = await site.store.sizes(site.prefix)
    if not (now := await inventory.load(database, workspace)) or now.site != site:
        return 0, 0, 0
    await require_no_foreign_objects(now, listed)
    has_replicas = spares_replicas and await database.value("select exists (select from pg_stat_replication)")
    dead = [pack for pack in now.own if pack.state in ("dead", "deleted") and not pack.used]
    due = [pack for pack in dead if not has_replicas or pack.state == "deleted" or pack.age > _REPLICA_GRACE]
    if keys := [key for key in map(now.key, due) if key in listed]:
        # Whoever takes the lock after this also takes its snapshot after this, and needs none of them.
        if not await database.value("select pg_try_advisory_xact_lock($1, $2)", OBJECTS_LOCK, workspace):
            raise PgfsError("A backup or a check is reading the objects.", "run pgfs gc when it has ended")
        await s3.run_concurrently(map(site.store.delete, keys))
    if site.threshold is None:
        await s3.run_concurrently(map(site.store.delete, now.probe_objects(listed)))
    await database.fetch(
        "update pgfs_data.pack set state = 'deleted', changed_at = clock_timestamp()"
        " where workspace = $1 and id = any($2) and state = 'dead'",
        workspace, [pack.id for pack in due],
    )  # fmt: skip
    await database.fetch(
        "delete from pgfs_data.pack where workspace = $1 and state = 'deleted' and changed_at < now() - $2::interval",
        workspace, _REMEMBERED,
    )  # fmt: skip
    return len(keys), sum(listed[key] for key in keys), len(dead) - len(due)


async def require_no_foreign_objects(known: Inventory, listed: dict[str, int]) -> None:
    # Another gc may have deleted one, and its row, since the listing.
    if (found := known.foreign_objects(listed)) and (
        found := found & (await known.site.store.sizes(known.site.prefix)).keys()
    ):
        raise ForeignObjectsError(known, len(found))


async def _versions(site: BucketLocation) -> list[s3.Version] | None:
    """The objects' versions, or None if the store cannot list them.

    Some stores answer with an empty list and no error, so the list must include an object that was just written.
    """
    store, key = site.store, site.trial_key()
    await store.put(key, b"")
    own = None
    try:
        versions = await store.versions(site.prefix)
        own = next((version for version in versions if version.key == key and version.is_current), None)
    finally:
        await store.delete(key, own.id if own and own.id != "null" else None)
    return versions if own else None


async def erase_versions(known: Inventory) -> list[Note]:
    """Deletes the old versions of deleted packs, in a bucket with versioning."""
    store = known.site.store
    needed = {known.key(pack) for pack in known.packs if pack.used}
    try:
        versions = await _versions(known.site)
        if versions is None:
            cause = f"The store does not list the versions in {known.folder}, so it may keep the deleted objects."
            return [Note(cause, "if the bucket has versioning, delete their old versions with the provider's tools")]
        needed |= {version.key for version in versions if version.is_current}
        old = [version for version in versions if known.parse(version.key) and version.key not in needed]
        await s3.run_concurrently(store.delete(version.key, version.id) for version in old)
    except RefusedError as error:
        cause = f"If the bucket has versioning, it keeps the deleted objects of {known.folder}. {error.cause}"
        return [Note(cause, "delete their old versions")]
    return []
