"""The part of gc and purge that works on object storage. It can stop at any point, and the next run continues."""

from collections.abc import Callable

from pgfs.errors import PgfsError
from pgfs.store import upkeep_locks
from pgfs.store.pg.database import Connection, Database
from pgfs.upkeep.objects import inventory, object_deletion
from pgfs.upkeep.objects.inventory import Inventory, Note, Pack
from pgfs.upkeep.objects.repack import Repacker

_SMALL_BYTES, _MANY_SMALL = 1 << 20, 8
_INHERITED = "objects that were written before a failover, or by the database that this is a copy of"


async def note_purge(connection: Connection, workspace: int) -> None:
    """Call it in the purge's transaction. Each run then rewrites every pack with unused bytes, until one succeeds."""
    await connection.execute("update pgfs_data.bucket set purges = purges + 1 where workspace = $1", workspace)


class ObjectCollector:
    def __init__(self, database: Database, workspace: int, progress: Callable[[str], None]) -> None:
        self._database, self._workspace, self._progress = database, workspace, progress
        self.objects = self.bytes = 0
        """The number and the size of the objects that it deleted."""
        self.moved = 0
        """The bytes that went from rows into packs."""
        self.notes: list[Note] = []

    async def run(self, gathers: bool = True) -> None:
        if not (known := await inventory.load(self._database, self._workspace)):
            return
        # What a purge removed may also lie in a pack whose chunk gc removed long ago.
        purges = known.purges
        spared = await self._sweep(known, purges)
        repacker = Repacker(self._database, self._workspace, known.site, self._progress)
        if gathers and known.site.threshold:
            await repacker.gather()
            self.moved = repacker.moved
        await repacker.repack(_wasteful(await self._reload(known), is_strict=bool(purges)))
        if repacker.moved or repacker.was_overtaken:
            spared = await self._sweep(known, purges)
        known = await self._reload(known)
        if repacker.damaged:
            self.notes.append(Note("Some chunks are missing or damaged, and stay where they are.", "pgfs check"))
        if spared:
            self.notes.append(
                Note("The server has replicas, so unused objects stay for an hour.", "pgfs gc, after that")
            )
        is_inherited = any(pack.used < pack.size for pack in known.inherited)
        if purges:
            self.notes += (versions_left := await object_deletion.erase_versions(known))
            if any(pack.state == "stored" and pack.used < pack.size for pack in known.own):
                self.notes.append(Note("Some objects could not be rewritten, and keep what was purged.", "pgfs gc"))
            elif not (is_inherited or versions_left):
                query = "update pgfs_data.bucket set purges = 0 where workspace = $1 and purges = $2"
                await self._database.fetch(query, self._workspace, purges)
        if known.site.threshold is None and all(pack.state == "deleted" for pack in known.own):
            if not any(pack.used for pack in known.packs):
                self.notes += await object_deletion.erase_versions(known) + await forget(self._database, known)
        elif is_inherited:
            cause = f"Unused content stays in {_INHERITED}."
            self.notes.append(Note(cause, "if no other database uses them, pgfs objects claim"))

    async def _sweep(self, known: Inventory, purges: int) -> int:
        self._progress("deleting objects")
        count, size, spared = await object_deletion.sweep(self._database, known, spares_replicas=not purges)
        self.objects, self.bytes = self.objects + count, self.bytes + size
        return spared

    async def _reload(self, known: Inventory) -> Inventory:
        if not (now := await inventory.load(self._database, self._workspace)) or now.site != known.site:
            raise PgfsError("The workspace's object storage was changed meanwhile.", "try again")
        return now


async def forget(database: Database, known: Inventory) -> list[Note]:
    """Deletes the settings of object storage that was turned off, unless a chunk is still in a pack."""
    async with database.transaction() as connection:
        await upkeep_locks.take(connection, upkeep_locks.CHUNKS, known.workspace)
        is_dropped = await connection.fetchval(
            "delete from pgfs_data.bucket where workspace = $1 and threshold is null"
            " and not exists (select from pgfs_data.chunk where workspace = $1 and pack is not null) returning true",
            known.workspace,
        )
    return left_behind(known) if is_dropped else []


def left_behind(known: Inventory) -> list[Note]:
    note = Note(f"{known.folder} keeps {_INHERITED}.", "if no other database uses them, delete that folder")
    return [note] * bool(known.inherited)


def _wasteful(known: Inventory, is_strict: bool) -> list[Pack]:
    stored = [pack for pack in known.own if pack.state == "stored" and pack.used]
    if is_strict:
        return [pack for pack in stored if pack.used < pack.size]
    if known.site.threshold is None:
        return []
    are_many = sum(pack.size < _SMALL_BYTES for pack in stored) >= _MANY_SMALL
    return [pack for pack in stored if 2 * pack.used < pack.size or (are_many and pack.size < _SMALL_BYTES)]
