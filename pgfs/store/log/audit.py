"""Verifies that the log's rows, its hash chain and its chunks are as they were written."""

import hashlib
from collections.abc import AsyncIterator, Callable, Sequence, Set
from typing import Any
from uuid import UUID

from pgfs.errors import DamageError
from pgfs.model.branches import Branch
from pgfs.model.checks import Problem
from pgfs.model.versions import first_version, segment_of, spell
from pgfs.store.content import ciphers, keyring, slices
from pgfs.store.content.ciphers import Cipher
from pgfs.store.log import runs, seals
from pgfs.store.log.operations import last_path
from pgfs.store.log.rows import Batch, Rows
from pgfs.store.log.segments import FIRST_CHAIN
from pgfs.store.log.tables import KEYS
from pgfs.store.objects import buckets, packs
from pgfs.store.objects.packs import PackedChunk
from pgfs.store.pg.database import Connection, Database, Row

_PREFETCH = 2000
_CHUNKS_PER_QUERY = 2000
_CHUNKS_PER_FETCH = 200


def total_of(rows: Batch, segment: Sequence[int | None]) -> int:
    """The amount that sealing a batch adds to the seal's sum."""
    tables = zip(KEYS, rows, strict=False)
    return sum(seals.total_of(*table) for table in [*tables, ("segment", [(None, *segment)] * bool(segment))])


async def has_chain(database: Database, branch: Branch, version: int, chain: bytes) -> bool:
    """Whether a batch on the branch's timeline ends at this version, with this value of the hash chain."""
    found = await database.value(
        "select chain from pgfs_data.batch"
        " where workspace = $1 and last_version = $3 and first_version <@ pgfs_data.timeline($1, $2)",
        branch.workspace_id, branch.id, version,
    )  # fmt: skip
    return bool(found == chain)


def _decrypts(cipher: Cipher, digest: bytes, stored: bytes | None) -> bool:
    try:
        return cipher.hash(cipher.decode(digest, stored)) == digest
    except DamageError:
        return False


class _Table:
    """A table's rows in the order of their versions."""

    def __init__(self, connection: Connection, name: str, workspace: int) -> None:
        self.name = name
        query = f"select * from pgfs_data.{name} where workspace = $1 order by version"
        self._rows = aiter(connection.cursor(query, workspace, prefetch=_PREFETCH))
        self._ahead: Row | None = None

    async def through(self, version: int) -> list[Row]:
        rows = []
        while (row := self._ahead or await anext(self._rows, None)) is not None:
            self._ahead = row if row["version"] > version else None
            if self._ahead:
                break
            rows.append(row)
        return rows

    def keyed(self, rows: list[Row]) -> Rows:
        return [tuple(row) for row in sorted(rows, key=lambda row: [row[column] for column in KEYS[self.name]])]


class Audit:
    """One verification of a workspace, in one snapshot. It reports each problem, and goes on."""

    def __init__(
        self,
        database: Database,
        workspace: int,
        report: Callable[[Problem], None],
        progress: Callable[[str], None],
        excused: Set[bytes] = frozenset(),
    ) -> None:
        self._progress, self._excused = progress, excused
        self._database = database
        self._workspace = workspace
        self._report = report
        self.operations = self.batches = self.chunks = 0
        self.seals: list[Row] = []
        self.lacks_key = False
        """Without the key, encrypted chunks are checked only against their checksums."""
        self._is_encrypted = False
        self._sealed = 0
        self._damaged: set[bytes] = set()
        self._gone: set[bytes] = set()
        """The damaged chunks whose object is missing."""
        self._needed: dict[bytes, tuple[int, int]] = {}
        """For each chunk that a slice refers to: its least valid length, and an inode that uses it."""

    async def run(self) -> None:
        cipher = await keyring.if_unlocked(self._database, self._workspace)
        self.lacks_key, self._is_encrypted = not cipher, not cipher or cipher.is_encrypted
        async with (
            buckets.keeping_objects(self._database, self._workspace),
            self._database.connection() as connection,
            connection.transaction(isolation="repeatable_read"),
        ):
            self._progress("hashing chunks")
            await self._hash_chunks(connection)
            if cipher and cipher.is_encrypted:
                await self._decrypt_chunks(connection, cipher)
            await self._read_packs(connection, cipher)
            await self._follow_chain(connection)
            await self._follow_seals(connection)
            await self._find_chunks(connection)
        for digest in self._damaged:
            self._report(
                Problem("chunk", f"Chunk {digest.hex()} is {'missing' if digest in self._gone else 'damaged'}.")
            )

    async def _hash_chunks(self, connection: Connection) -> None:
        row = await connection.fetchrow(
            "select count(*),"
            " array_agg(hash) filter (where pack is null and pgfs_data.is_intact(hash, data, $2) is not true)"
            " from (select hash, pack, pgfs_data.data_of(c) as data from pgfs_data.chunk c where workspace = $1) c",
            self._workspace,
            self._is_encrypted,
        )
        assert row
        self.chunks, self._damaged = row[0], set(row[1] or ())

    async def _decrypt_chunks(self, connection: Connection, cipher: Cipher) -> None:
        query, done = "select hash, data from pgfs_data.chunk where workspace = $1 and pack is null", 0
        async for digest, stored in connection.cursor(query, self._workspace, prefetch=_CHUNKS_PER_FETCH):
            if not _decrypts(cipher, digest, stored):
                self._damaged.add(digest)
            self._progress(f"{(done := done + 1):,} of {self.chunks:,} chunks decrypted")

    async def _read_packs(self, connection: Connection, cipher: Cipher | None) -> None:
        faults, done = dict[UUID, str](), 0
        cursor = await connection.cursor(packs.ALL_PLACES, self._workspace)
        while places := [PackedChunk(*row) for row in await cursor.fetch(packs.PLACES_PER_READ)]:
            found = await packs.read(connection, self._workspace, places)
            for place in places:
                if (stored := found[place.hash]) is None:
                    self._gone.add(place.hash)
                if stored is None or not self._is_sound(cipher, place, stored):
                    self._damaged.add(place.hash)
                    faults[place.pack] = "missing" if stored is None else "damaged"
            self._progress(f"{(done := done + len(places)):,} chunks read from object storage")
        for pack, fault in faults.items():
            site = await buckets.load(connection, self._workspace)
            query = "select origin from pgfs_data.pack where workspace = $1 and id = $2"
            origin = await connection.fetchval(query, self._workspace, pack)
            name = site.url_of(site.key(origin, pack)) if site and origin else pack.hex
            self._report(Problem("object", f"Object {name} is {fault}."))

    def _is_sound(self, cipher: Cipher | None, place: PackedChunk, stored: bytes) -> bool:
        return (
            ciphers.is_intact(place.hash, stored, self._is_encrypted)
            and ciphers.length(stored, self._is_encrypted) == place.length
            and (not (cipher and cipher.is_encrypted) or _decrypts(cipher, place.hash, stored))
        )

    async def _follow_chain(self, connection: Connection) -> None:
        segments = {
            row[0]: tuple(row)
            for row in await connection.fetch(
                "select number, branch, base, replaced from pgfs_data.segment where workspace = $1", self._workspace
            )
        }
        ends: dict[int, tuple[int, bytes]] = {}
        async for batch, rows in self._batches(connection):
            first, last, number = batch["first_version"], batch["last_version"], segment_of(batch["first_version"])
            span, segment = f"{spell(first)} to {spell(last)}", segments.get(number)
            if segment is None:
                self._report(Problem("log", f"The segment of {span} is missing."))
                continue
            starts = first == first_version(number)
            previous_end, previous = await self._start(connection, segment) if starts else ends.get(number, (0, b""))
            if (digest := batch["digest"]) is None:
                self._sealed += total_of(rows, segment if starts else ())
            elif rows.digest(segment if starts else ()) != digest:
                self._report(Problem("log", f"The rows of {span} are not those that were written."))
            if (digest and hashlib.sha256(previous + digest).digest() != batch["chain"]) or previous_end + 1 != first:
                self._report(Problem("log", f"The hash chain breaks before {span}."))
            ends[number] = (last, batch["chain"])
        for number in segments.keys() - ends.keys():
            self._report(Problem("log", f"Segment {number} has no operations."))
        last_of_branch = {segments[number][1]: end for number, end in sorted(ends.items())}
        for branch in await connection.fetch("select * from pgfs_data.branch where workspace = $1", self._workspace):
            if last_of_branch.get(branch["id"]) != (branch["head"], branch["chain"]):
                self._report(Problem("log", f"The log of branch {branch['name']} does not end at its head."))

    async def _follow_seals(self, connection: Connection) -> None:
        self.seals = await connection.fetch(
            "select id, at, kind, actor, total, chain from pgfs_data.seal where workspace = $1 order by id",
            self._workspace,
        )
        previous, total = seals.FIRST_CHAIN, seals.packed(0)
        for seal in self.seals:
            if seals.chained(previous, *tuple(seal)[:-1]) != seal["chain"]:
                self._report(Problem("log", f"The chain of seals breaks before seal {seal['id']}."))
            previous, total = seal["chain"], seal["total"]
        if total != seals.packed(self._sealed):
            self._report(Problem("log", "The rows that gc and purge have left are not those that they sealed."))

    async def _start(self, connection: Connection, segment: tuple[Any, ...]) -> tuple[int, bytes]:
        """A rollback continues the chain of the head that it replaced, and a new branch that of its base."""
        number, _, base, replaced = segment
        chain = await connection.fetchval(
            "select chain from pgfs_data.batch where workspace = $1 and last_version >= $2"
            " order by last_version limit 1",
            self._workspace,
            replaced or base,
        )
        return first_version(number) - 1, chain or FIRST_CHAIN

    async def _batches(self, connection: Connection) -> AsyncIterator[tuple[Row, Batch]]:
        tables = [_Table(connection, name, self._workspace) for name in KEYS]
        query = "select * from pgfs_data.batch where workspace = $1 order by last_version"
        async for batch in connection.cursor(query, self._workspace, prefetch=_PREFETCH):
            await self._report_strays(tables, batch["first_version"] - 1)
            found = [await table.through(batch["last_version"]) for table in tables]
            self.batches += 1
            self.operations += runs.count(found[0])
            self._progress(f"{self.operations:,} operations verified")
            self._note_slices(found[-1])
            if len(self._needed) > _CHUNKS_PER_QUERY:
                await self._find_chunks(connection)
            operations, inodes, entries, blocks = (table.keyed(rows) for table, rows in zip(tables, found, strict=True))
            yield batch, Batch(operations, inodes, entries, blocks, [])
        await self._report_strays(tables, 2**63 - 1)

    async def _report_strays(self, tables: list[_Table], version: int) -> None:
        for table in tables:
            if rows := await table.through(version):
                self._report(Problem("log", f"No batch wrote the {table.name} row at {spell(rows[0]['version'])}."))

    def _note_slices(self, blocks: list[Row]) -> None:
        for row in blocks:
            whole = len(row["slices"]) // slices.PACKED_BYTES * slices.PACKED_BYTES  # else the digest differs too
            for part in slices.unpack(row["version"], row["slices"][:whole]):
                if part.chunk != slices.HOLE and not slices.is_lost(part.chunk):
                    need = (part.skip + part.length, row["inode"])
                    self._needed[part.chunk] = max(need, self._needed.get(part.chunk, need))

    async def _find_chunks(self, connection: Connection) -> None:
        needed, self._needed = self._needed, {}
        lengths = await connection.fetch(
            "select wanted, (select coalesce(length, pgfs_data.chunk_length(data, $3)) from pgfs_data.chunk"
            " where workspace = $1 and hash = wanted)"
            " from unnest($2::bytea[]) wanted",
            self._workspace,
            list(needed),
            self._is_encrypted,
        )
        for digest, length in lengths:
            least, inode = needed[digest]
            if length is None and digest in self._excused:
                continue
            if length is None or length < least or digest in self._damaged:
                self._damaged.discard(digest)
                path = await connection.fetchval(f"select {last_path('$2')}", self._workspace, inode)
                state = "missing" if length is None or digest in self._gone else "damaged"
                self._report(Problem("chunk", f"Chunk {digest.hex()} is {state}; {path or f'inode {inode}'} used it."))
