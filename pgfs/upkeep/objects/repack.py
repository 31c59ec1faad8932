"""Moves chunks from rows into packs, from packs into fuller packs, and back into rows. Each move commits by itself."""

from collections.abc import Callable, Mapping, Sequence

from pgfs.store import upkeep_locks
from pgfs.store.content import ciphers
from pgfs.store.content.chunks import lacking
from pgfs.store.log import scans
from pgfs.store.objects import packs
from pgfs.store.objects.buckets import BucketLocation
from pgfs.store.objects.packs import PackedChunk
from pgfs.store.pg.database import Database
from pgfs.upkeep.objects.inventory import Pack
from pgfs.util import sizes

_HASHES_PER_FETCH = 2000


class Repacker:
    def __init__(
        self, database: Database, workspace: int, site: BucketLocation, progress: Callable[[str], None]
    ) -> None:
        self._database, self._workspace, self._site, self._progress = database, workspace, site, progress
        self.moved = 0
        """The number of bytes moved."""
        self.damaged: list[bytes] = []
        """The chunks that stay where they are, since they could not be read."""
        self.was_overtaken = False
        """Whether a move was skipped, because another gc or a purge interfered."""

    async def gather(self) -> None:
        """Packs the chunks of large files that are still in rows, such as older content and small writes."""
        waiting: dict[bytes, int] = {}
        async with self._database.connection() as connection, connection.transaction(readonly=True):
            cursor = await connection.cursor(
                scans.UNPACKED_CHUNKS_OF_LARGE_FILES, self._workspace, self._site.threshold
            )
            while rows := await cursor.fetch(_HASHES_PER_FETCH):
                waiting |= {row[0]: row[1] for row in rows}
                *full, last = packs.split_into_packs(waiting.items(), lambda chunk: chunk[1])
                for share in full:
                    await self._gather([digest for digest, _ in share])
                waiting = dict(last)
        await self._gather(list(waiting))

    async def repack(self, old: Sequence[Pack]) -> None:
        """Copies the chunks of these packs into new ones. Afterwards only damaged chunks refer to the old packs."""
        for share in packs.split_into_packs(old, lambda pack: pack.used):
            await self._pack(await self._read(share))

    async def bring_back(self, old: Sequence[Pack]) -> None:
        for share in packs.split_into_packs(old, lambda pack: pack.used):
            chunks = await self._read(share)
            async with upkeep_locks.transaction(self._database, self._workspace) as connection:
                await connection.executemany(
                    "update pgfs_data.chunk set (data, pack, start, size, length) = ($3, null, null, null, null)"
                    " where workspace = $1 and hash = $2",
                    [(self._workspace, *chunk) for chunk in chunks.items()],
                )
            self._note(chunks)

    async def _gather(self, hashes: list[bytes]) -> None:
        rows = await self._database.fetch(
            "select wanted, (select pgfs_data.data_of(c) from pgfs_data.chunk c where workspace = $1 and hash = wanted)"
            " from unnest($2::bytea[]) wanted",
            self._workspace, hashes,
        )  # fmt: skip
        await self._pack(self._intact({row[0]: row[1] for row in rows if row[1] is not None}))

    async def _read(self, old: Sequence[Pack]) -> dict[bytes, bytes]:
        places = await self._places(old)
        found = await packs.read(self._database, self._workspace, places)
        if None in found.values():  # another gc may have moved them
            found = {place.hash: found[place.hash] for place in await self._places(old)}
        return self._intact(found)

    async def _places(self, old: Sequence[Pack]) -> list[PackedChunk]:
        rows = await self._database.fetch(
            f"select c.* from unnest($2::uuid[]) with ordinality p(id, n), lateral (select {packs.PLACE}"
            " from pgfs_data.chunk where pack = p.id and workspace + 0 = $1 offset 0) c order by p.n, c.start",
            self._workspace, [pack.id for pack in old],
        )  # fmt: skip
        return [PackedChunk(*row) for row in rows]

    def _intact(self, chunks: Mapping[bytes, bytes | None]) -> dict[bytes, bytes]:
        """Drops damaged chunks. The read may have failed just once, so a bad copy must not replace the original."""
        is_encrypted = self._site.is_encrypted
        sound = {key: data for key, data in chunks.items() if data and ciphers.is_intact(key, data, is_encrypted)}
        self.damaged += chunks.keys() - sound.keys()
        return sound

    async def _pack(self, chunks: dict[bytes, bytes]) -> None:
        if not chunks:
            return
        database, workspace = self._database, self._workspace
        sent = await packs.send(database, workspace, self._site, chunks)
        async with upkeep_locks.transaction(database, workspace) as connection:
            await upkeep_locks.take(connection, upkeep_locks.CHUNKS, workspace)  # no writer may add a patch on these
            # A chunk that was removed since it was read may have been purged, and must not survive in this pack.
            if (
                not sent
                or await lacking(connection, workspace, chunks)
                or not await packs.confirm(connection, workspace, sent)
            ):
                self.was_overtaken = True
                return
            await connection.execute("select pgfs_data.unpatch($1, $2)", workspace, list(chunks))
            await connection.executemany(
                "update pgfs_data.chunk"
                " set (data, base, patch, pack, start, size, length) = (null, null, null, $3, $4, $5, $6)"
                " where workspace = $1 and hash = $2",
                [(workspace, *place) for place in sent.places],
            )
        self._note(chunks)

    def _note(self, chunks: dict[bytes, bytes]) -> None:
        self.moved += sum(map(len, chunks.values()))
        self._progress(f"moving content: {sizes.spell(self.moved)}")
