"""Overwrites a secret in files and attachments. Sizes and offsets stay as they were.

The secret is searched for in chunks and across their boundaries. Masked chunks then replace the ones that hold it.
"""

import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from pgfs.history.attachments import Stored
from pgfs.model.blocks import BLOCK_BITS
from pgfs.model.purges import Remnant
from pgfs.store import unused_chunks
from pgfs.store.content import slices
from pgfs.store.log import scans
from pgfs.store.log.rows import STORE_CHUNK
from pgfs.store.objects import packs
from pgfs.store.objects.packs import PackedChunk
from pgfs.store.pg.database import Row
from pgfs.upkeep.purge.chunk_boundaries import Boundary, Part, around, boundaries
from pgfs.upkeep.purge.secret import Secret, Span
from pgfs.upkeep.purge.transaction import PurgeTransaction
from pgfs.util.ranges import Ranges

Marks = defaultdict[tuple[bytes, int], Ranges]
"""The secret's bytes in a chunk, keyed by the chunk and its offset in one file. Other files may share the chunk."""

_CHUNKS_PER_PAGE = 200
_REMEMBERED_ENDS = 200_000


class Masking:
    def __init__(self, txn: PurgeTransaction, secret: Secret) -> None:
        self._txn, self._secret, self._reader = txn, secret, txn.reader
        self.reach = secret.longest - 1
        self.holding: set[bytes] = set()
        """The chunks that contain the whole secret."""
        self.spared: set[bytes] = set()
        """Those of them that a database uses."""
        self._ends: dict[bytes, tuple[int, int, int]] = {}
        """Each chunk's length, first byte and last byte. They rule out most boundaries without reading it again."""
        self._replacements: dict[tuple[bytes, tuple[Span, ...]], bytes] = {}

    async def scan(self) -> None:
        async for page in self._pages():
            for digest, stored in page:
                if not (data := self._reader.decode(digest, stored)):
                    detail = f"Chunk {digest.hex()} is damaged, and was not searched."
                    self._txn.report.remnants.append(Remnant("damaged", detail, "pgfs check names its file"))
                    continue
                if self._secret.is_in(data):
                    self.holding.add(digest)
                if len(self._ends) < _REMEMBERED_ENDS:
                    self._ends[digest] = len(data), data[0], data[-1]

    async def length(self, chunk: bytes) -> int:
        return ends[0] if (ends := self._ends.get(chunk)) else len(await self._reader.one(chunk))

    async def marks(self, boundaries: Iterable[Boundary], found: Marks) -> None:
        for visible, index in boundaries:
            edge = visible[index].start
            pair = await self._byte(visible[index - 1], edge - 1), await self._byte(visible[index], edge)
            if pair in self._secret.pairs:
                await self._mark(around((visible, index), self.reach), edge, found)

    async def replacement(self, chunk: bytes, marked: Ranges | None) -> bytes:
        """The hash of the masked chunk, which is the given hash if the chunk has no part of the secret."""
        if not marked and chunk not in self.holding:
            return chunk
        key = chunk, tuple(marked or ())
        if key not in self._replacements:
            cipher, data = self._txn.cipher, self._secret.masked(await self._reader.one(chunk), key[1])
            digest = self._replacements[key] = cipher.hash(data)
            await self._txn.execute(STORE_CHUNK, digest, cipher.encode(digest, data))
        return self._replacements[key]

    async def remove_replaced(self) -> None:
        txn, replaced = self._txn, self.holding | {chunk for chunk, _ in self._replacements}
        txn.report.chunks = len(replaced - self.spared | {chunk for chunk, _ in self._replacements})
        if replaced and not txn.report.dry_run:
            await unused_chunks.remove_unnamed(txn.connection, txn.workspace, replaced)

    async def _pages(self) -> AsyncIterator[Iterable[Iterable[Any]]]:
        """Yields pages of (hash, stored bytes) for all chunks."""
        txn = self._txn
        query = "select hash, pgfs_data.data_of(c) from pgfs_data.chunk c where workspace = $1 and pack is null"
        async for page in txn.pages("searching chunks", query, size=_CHUNKS_PER_PAGE):
            yield page
        async for page in txn.pages("searching objects", packs.ALL_PLACES, size=packs.PLACES_PER_READ):
            yield (await packs.read(txn.connection, txn.workspace, [PackedChunk(*row) for row in page])).items()

    async def _byte(self, part: Part, position: int) -> int | None:
        offset = position - part.origin
        if (ends := self._ends.get(part.chunk)) and offset in (0, ends[0] - 1):
            return ends[2 if offset else 1]
        data = await self._reader.one(part.chunk)
        return data[offset] if offset < len(data) else None

    async def _mark(self, parts: list[Part], edge: int, found: Marks) -> None:
        data, low = await self._reader.some(part.chunk for part in parts), parts[0].start
        window = b"".join(
            data[chunk][start - origin : end - origin].ljust(end - start, b"\0") for start, end, chunk, origin in parts
        )
        for first, last in self._secret.spans(window):
            for start, end, chunk, origin in parts if low + first < edge < low + last else ():
                start, end = max(start, low + first), min(end, low + last)
                if start < end and data[chunk]:
                    found[chunk, origin].add(start - origin, end - origin)


_ROWS_PER_PAGE = 200


async def mask(txn: PurgeTransaction, secret: Secret) -> None:
    masking = Masking(txn, secret)
    await masking.scan()
    marks = await _across_boundaries(txn, masking)
    if marks or masking.holding:
        await _mask_blocks(txn, masking, marks)
    await _mask_attachments(txn, masking, secret)
    await masking.remove_replaced()


async def _across_boundaries(txn: PurgeTransaction, masking: Masking) -> dict[tuple[int, int], Marks]:
    """The bytes of the secret that span chunk boundaries, by inode and generation."""
    bases = {
        row[0]: row[1] for row in await txn.fetch("select number, base from pgfs_data.segment where workspace = $1")
    }
    marks: dict[tuple[int, int], Marks] = {}
    before: list[Row] = []
    async for rows in _blocks(txn):
        inode, generation, number = _key(rows[0])
        if inode in txn.spared:
            continue
        if before and _key(before[0]) != (inode, generation, number - 1):
            before = []
        if before or len(rows) > 1 or len(rows[0]["slices"]) > slices.PACKED_BYTES:
            found = marks.get((inode, generation), Marks(Ranges))
            await masking.marks(boundaries(rows, before, masking.reach, bases), found)
            if found:
                marks[inode, generation] = found
        before = rows
    return marks


async def _blocks(txn: PurgeTransaction) -> AsyncIterator[list[Row]]:
    """All the rows of one block at a time."""
    rows: list[Row] = []
    async for page in txn.pages("searching blocks", scans.ALL_BLOCK_ROWS, size=_ROWS_PER_PAGE):
        for row in page:
            if rows and _key(row) != _key(rows[0]):
                yield rows
                rows = []
            rows.append(row)
    if rows:
        yield rows


def _key(row: Row) -> tuple[int, int, int]:
    return row["inode"], row["generation"], row["block"]


async def _mask_blocks(txn: PurgeTransaction, masking: Masking, marks: dict[tuple[int, int], Marks]) -> None:
    async for page in txn.pages("rewriting blocks", scans.ALL_BLOCK_ROWS, size=_ROWS_PER_PAGE):
        for row in page:
            own, base = marks.get((row["inode"], row["generation"]), defaultdict()), row["block"] << BLOCK_BITS
            old = slices.unpack(row["version"], row["slices"])
            if not own and masking.holding.isdisjoint(part.chunk for part in old):
                continue
            if name := txn.spared.get(row["inode"]):
                txn.spared_with_secret.add(name)
                masking.spared |= masking.holding.intersection(part.chunk for part in old)
                continue
            new = [
                p._replace(chunk=await masking.replacement(p.chunk, own.get((p.chunk, base + p.start - p.skip))))
                for p in old
            ]
            if new != old:
                txn.rewrite.replace("block_version", row, slices=slices.pack(new, row["version"]))
                txn.inodes.add(row["inode"])


async def _mask_attachments(txn: PurgeTransaction, masking: Masking, secret: Secret) -> None:
    query = "select branch, name, attachments from pgfs_data.savepoint where workspace = $1 and attachments <> '[]'"
    async for page in txn.pages("searching attachments", query, size=20):
        for branch, savepoint, text in page:
            old = msgspec.json.decode(text, type=list[Stored])
            new, taken = [], {each.name.encode() for each in old}
            for each in old:
                if secret.is_in(name := each.name.encode()):
                    taken.add(name := next(other for other in secret.replacement_names(name) if other not in taken))
                new.append(await _masked(txn, masking, secret, each, name.decode(errors="replace")))
            if new != old:
                txn.report.attachments += sum(a != b for a, b in zip(old, new, strict=True))
                await txn.execute(
                    "update pgfs_data.savepoint set attachments = $4"
                    " where workspace = $1 and branch = $2 and name = $3",
                    branch, savepoint, msgspec.json.encode(new).decode(),
                )  # fmt: skip


async def _masked(txn: PurgeTransaction, masking: Masking, secret: Secret, attachment: Stored, name: str) -> Stored:
    parts, position, marks = [], 0, Marks(Ranges)
    for chunk in map(bytes.fromhex, attachment.chunks):
        parts.append(Part(position, end := position + await masking.length(chunk), chunk, position))
        position = end
    await masking.marks(((parts, index) for index in range(1, len(parts))), marks)
    chunks = [(await masking.replacement(part.chunk, marks.get(part[2:]))).hex() for part in parts]
    digest = attachment.sha256
    if digest and chunks != attachment.chunks:
        running = hashlib.sha256()
        for part in parts:
            running.update(secret.masked(await txn.reader.one(part.chunk), marks.get(part[2:], ())))
        digest = running.hexdigest()
    return Stored(name, attachment.size, digest, chunks)
