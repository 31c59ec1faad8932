"""Finds a secret in chunks and across their boundaries, and makes the masked chunks that replace them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from typing import Any

from pgfs.model.purges import Remnant
from pgfs.store import unused_chunks
from pgfs.store.log.rows import STORE_CHUNK
from pgfs.store.objects import packs
from pgfs.store.objects.packs import PackedChunk
from pgfs.upkeep.purge.chunk_boundaries import Boundary, Part, around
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
        txn.report.chunks = len(replaced)
        if replaced and not txn.report.dry_run:
            await unused_chunks.remove_unnamed(txn.connection, txn.workspace, replaced)

    async def _pages(self) -> AsyncIterator[Iterable[Iterable[Any]]]:
        """Yields pages of (hash, stored bytes) for all chunks."""
        txn, query = self._txn, "select hash, data from pgfs_data.chunk where workspace = $1 and pack is null"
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
