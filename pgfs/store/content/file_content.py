"""Reads and stores the content of whole files, many at a time, for commands that work without a mount."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence

from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count, block_spans
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, reach_of, tip_of
from pgfs.store.content import keyring, slices
from pgfs.store.content.ciphers import Buffer as Buffer
from pgfs.store.content.ciphers import Cipher
from pgfs.store.content.slices import Slice
from pgfs.store.log.rows import chunk_row
from pgfs.store.objects import uploads
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees, assemble
from pgfs.util.overlap import awaited_ahead

Body = dict[int, list[Slice]]
"""A file's content: the visible slices of each block, by block number. Bytes that no slice covers are holes."""

_FILES_PER_QUERY = 2000
_BLOCKS_PER_READ = 8
_BYTES_PER_QUERY = 16 << 20
_LAYERS = """
    select f.inode, t.tip, n, r.version, r.slices
    from (select tip, array_agg(inode), array_agg(generation), array_agg(blocks)
          from unnest($3::bigint[], $4::bigint[], $5::bigint[], $6::bigint[])
               f(inode, tip, generation, blocks)
          group by tip) t(tip, inodes, generations, sizes),
         pgfs_data.readable_up_to($1, $2, t.tip) view,
         unnest(t.inodes, t.generations, t.sizes) f(inode, generation, blocks),
         lateral (select 0::bigint where f.blocks = 1
                  union all
                  select w from pgfs_data.written_blocks($1, f.inode, f.generation) w
                  where f.blocks > 1 and w < f.blocks) written(n),
         pgfs_data.block_rows($1, f.inode, f.generation, n, view) r
    order by r.version
"""


def cut(cipher: Cipher, data: Buffer, offset: int, body: Body, chunks: dict[bytes, Buffer]) -> None:
    """Cuts `data` into chunks, appends their slices to `body` at `offset`, and adds them to `chunks` for storing."""
    for digest, piece in cipher.pieces(data) if data else ():
        chunks[digest], skip = piece, 0
        for block, start, end in block_spans(offset, offset + len(piece)):
            body.setdefault(block, []).append(Slice(0, start, end - start, skip, digest))
            skip += end - start
        offset += len(piece)


def has_lost(body: Body | None) -> bool:
    """Whether gc has thinned some of the file's content."""
    return any(slices.is_lost(part.chunk) for parts in (body or {}).values() for part in parts)


class FileContent:
    def __init__(self, database: Database, workspace: int) -> None:
        self._database = database
        self._workspace = workspace
        self._trees = Trees(database, workspace)

    async def load(self, view: View, files: Sequence[tuple[int, Attributes]], tips: Sequence[int] = ()) -> list[Body]:
        """Returns the body of each (inode, attributes). Versions are set to 0, so bodies can be compared with ==.

        With `tips`, each file is read as of its own version, which the view must include.
        """
        keys = list(zip([inode for inode, _ in files], tips or [tip_of(view)] * len(files), strict=True))
        sizes = {key: a for key, (_, a) in zip(keys, files, strict=True) if a.allocated}
        wanted = [(*key, a.generation, block_count(a.size)) for key, a in sizes.items()]
        layers: defaultdict[tuple[int, int, int], list[Slice]] = defaultdict(list)
        pages = (wanted[first : first + _FILES_PER_QUERY] for first in range(0, len(wanted), _FILES_PER_QUERY))
        queries = (self._database.fetch(_LAYERS, self._workspace, view, *zip(*page, strict=True)) for page in pages)
        async for rows in awaited_ahead(queries):
            for inode, tip, block, version, packed in rows:
                last = min(reach_of(view, version), tip)
                layers[inode, tip, block] += [s for s in slices.unpack(version, packed) if s.version <= last]
        bodies: dict[tuple[int, int], Body] = {key: {} for key in keys}
        for inode, tip, block in sorted(layers):
            if parts := slices.visible(layers.pop((inode, tip, block))):
                bodies[inode, tip][block] = [Slice(0, *part[1:]) for part in parts]
        return [bodies[key] for key in keys]

    async def read(self, files: Sequence[tuple[Body, int]], unstored: Mapping[bytes, Buffer] = {}) -> list[bytes]:
        """Returns the whole content of each (body, size). `unstored` has chunks that are not in the database yet."""
        named = {part.chunk for body, _ in files for parts in body.values() for part in parts}
        chunks = {digest: bytes(unstored[digest]) for digest in named if digest in unstored}
        needed = list(named - chunks.keys())
        for first in range(0, len(needed), _FILES_PER_QUERY):
            chunks |= await self._trees.chunks(set(needed[first : first + _FILES_PER_QUERY]))
        return [b"".join([_block(body, size, n, chunks) for n in range(block_count(size))]) for body, size in files]

    async def stream(self, body: Body, size: int) -> AsyncIterator[bytes]:
        """Yields the file's content, one block at a time."""
        for first in range(0, block_count(size), _BLOCKS_PER_READ):
            numbers = range(first, min(first + _BLOCKS_PER_READ, block_count(size)))
            chunks = await self._trees.chunks({part.chunk for n in numbers for part in body.get(n, ())})
            for number in numbers:
                yield bytes(_block(body, size, number, chunks))

    async def store(self, chunks: Mapping[bytes, Buffer], are_large: bool = False) -> None:
        """Encodes and stores chunks. With `are_large`, they go to the workspace's bucket if it has one.

        This needs no lease, because a chunk that no row refers to changes no tree.
        """
        if chunks and (cipher := await keyring.cipher(self._database, self._workspace)).is_encrypted:
            chunks = await asyncio.to_thread(_encoded, cipher, chunks)
        if chunks and are_large:
            chunks = await uploads.offload(self._database, self._workspace, chunks)
        # Insert in hash order, so that two writers of the same chunks cannot deadlock.
        waiting = sorted(chunks, reverse=True)
        while waiting:
            hashes: list[bytes] = []
            size = 0
            while waiting and size < _BYTES_PER_QUERY:
                hashes.append(waiting.pop())
                size += len(chunks[hashes[-1]])
            rows = [chunk_row(self._workspace, digest, chunks[digest]) for digest in hashes]
            await self._database.fetch("select pgfs_data.store_chunks($1, $2)", self._workspace, rows)


def _encoded(cipher: Cipher, chunks: Mapping[bytes, Buffer]) -> dict[bytes, Buffer]:
    return {digest: cipher.encode(digest, data) for digest, data in chunks.items()}


def _block(body: Body, size: int, number: int, chunks: dict[bytes, bytes]) -> Buffer:
    return assemble(body.get(number, ()), chunks).read(0, min(size - (number << BLOCK_BITS), BLOCK_SIZE))
