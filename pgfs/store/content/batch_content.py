"""Turns the writes and truncations of a batch into rows of `chunk` and `block_version`.

A block's row holds only the slices that one batch wrote. Its *depth* is the number of older rows that a reader must
also apply. A row of depth 0 *stands alone*: it describes the whole block.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from pgfs.errors import PgfsError
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, BlockKey, block_count, block_spans
from pgfs.model.operations import Operation
from pgfs.model.versions import View
from pgfs.store.content import slices
from pgfs.store.content.ciphers import Buffer, Cipher
from pgfs.store.content.patches import Patcher
from pgfs.store.content.slices import HOLE, Slice
from pgfs.store.log.rows import Rows, chunk_row
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees, assemble

MAX_DEPTH = 15
"""A row that would be deeper than this is written to stand alone, which limits the cost of a read."""
MAX_SLICES = 512
"""If such a row would need more slices than this, the block's content is cut into new chunks."""

_REMEMBERED_DEPTHS = 20_000
_LONGEST_RECORD = 16 << 10
"""A write of up to this size in the middle of a file is a page or a line of a log, and not a part of a save."""


class ChunkedBatch:
    """The chunks and slices of one batch. ContentWriter.rows() adds those that need the database."""

    def __init__(self, cipher: Cipher, operations: list[Operation]) -> None:
        """Cuts the writes into chunks. That needs no database, so it can overlap with the previous batch's commit."""
        self._cipher = cipher
        self.chunks: dict[bytes, Buffer] = {}
        """By hash, and already encoded by the cipher."""
        self.saved: dict[bytes, Buffer] = {}
        """The chunks that may be edits of earlier ones. None is if encrypted, since SQL must apply the patches."""
        self.slices: defaultdict[BlockKey, list[Slice]] = defaultdict(list)
        self.standing_alone: dict[BlockKey, bool] = {}
        runs: dict[tuple[int, int], list[Operation]] = {}
        for op in operations:
            if op.data:
                run = runs.setdefault((op.inode, op.attributes.generation), [])
                if run and run[-1].offset + len(run[-1].data) != op.offset:
                    self._add_run(run)
                    run.clear()
                run.append(op)
        for run in runs.values():
            self._add_run(run)

    def cut(self, data: bytes | bytearray) -> Iterator[tuple[int, bytes]]:
        """Adds the data to `chunks`, and yields the length and hash of each chunk."""
        for digest, piece in self._cipher.pieces(data):
            self.chunks[digest] = self._cipher.encode(digest, piece)
            yield len(piece), digest

    def _add_run(self, writes: list[Operation]) -> None:
        """Cuts consecutive writes as one, so that chunk boundaries do not depend on the size of a program's writes."""
        data = b"".join([write.data for write in writes])
        chunks = self.cut(data)
        is_save = not self._cipher.is_encrypted and (writes[0].offset == 0 or len(data) > _LONGEST_RECORD)
        chunk_start = chunk_end = writes[0].offset
        for write in writes:
            position, end = write.offset, write.offset + len(write.data)
            while position < end:
                if position == chunk_end:
                    length, chunk = next(chunks)
                    chunk_start, chunk_end = chunk_end, chunk_end + length
                    if is_save:
                        self.saved[chunk] = self.chunks[chunk]
                block, start = divmod(position, BLOCK_SIZE)
                length = min(end - position, chunk_end - position, BLOCK_SIZE - start)
                part = Slice(write.version, start, length, position - chunk_start, chunk)
                self.slices[write.inode, write.attributes.generation, block].append(part)
                position += length


class ContentWriter:
    """Builds the content rows of one writer's batches.

    It remembers the depths of the rows that it has built. So it must be replaced if one of its batches is not
    committed.
    """

    def __init__(self, database: Database, workspace: int, patcher: Patcher) -> None:
        self._patcher = patcher
        self._database = database
        self._workspace = workspace
        self._trees = Trees(database, workspace)
        self._depths: OrderedDict[BlockKey, int] = OrderedDict()

    async def rows(self, view: View, operations: list[Operation], chunked: ChunkedBatch) -> tuple[Rows, Rows]:
        """Returns the rows of `block_version` and of `chunk`. `view` is the tree just before the operations."""
        for op in operations:
            file = (op.inode, op.attributes.generation)
            if op.data:
                for block, _, _ in block_spans(op.offset, op.offset + len(op.data)):
                    # A block beyond the old end of the file was all holes, so its older rows do not matter.
                    chunked.standing_alone.setdefault((*file, block), block << BLOCK_BITS >= op.old_size)
            elif op.kind == "truncate" and 0 < op.attributes.size < op.old_size:
                await self._shrink(chunked, op)

        await self._load_depths(view, [key for key, alone in chunked.standing_alone.items() if not alone])
        blocks = [await self._row(view, chunked, key) for key in sorted(chunked.slices)]
        while len(self._depths) > _REMEMBERED_DEPTHS:
            self._depths.popitem(last=False)
        patches, data = await self._patcher.patches(chunked.saved), chunked.chunks
        return blocks, [chunk_row(self._workspace, key, data[key], *patches.get(key, ())) for key in sorted(data)]

    async def _shrink(self, chunked: ChunkedBatch, op: Operation) -> None:
        """Covers the content beyond a truncated file's new size with holes."""
        file, size = (op.inode, op.attributes.generation), op.attributes.size
        first = size >> BLOCK_BITS
        written = set(await self._trees.written_blocks(*file, first))
        written.update(key[2] for key in chunked.standing_alone if key[:2] == file)
        for block in written:
            if first <= block < block_count(op.old_size):
                start = max(size - (block << BLOCK_BITS), 0)
                chunked.standing_alone.setdefault((*file, block), start == 0)
                chunked.slices[(*file, block)].append(Slice(op.version, start, BLOCK_SIZE - start, 0, HOLE))

    async def _load_depths(self, view: View, keys: list[BlockKey]) -> None:
        if unknown := [key for key in keys if key not in self._depths]:
            rows = await self._database.fetch(
                "select i, g, b, (select count(*) - 1 from pgfs_data.block_rows($1, i, g, b, $2))"
                " from unnest($3::bigint[], $4::bigint[], $5::bigint[]) wanted(i, g, b)",
                self._workspace, view, *zip(*unknown, strict=True),
            )  # fmt: skip
            self._depths.update(((row[0], row[1], row[2]), row[3]) for row in rows)

    async def _row(self, view: View, chunked: ChunkedBatch, key: BlockKey) -> tuple[object, ...]:
        parts = sorted(chunked.slices[key])
        version = parts[0].version
        depth = 0 if chunked.standing_alone[key] else self._depths[key] + 1
        if depth > MAX_DEPTH:
            beneath = await self._flattened(view, chunked, key)
            parts, depth = [part._replace(version=version) for part in beneath] + parts, 0
        self._depths[key] = depth
        self._depths.move_to_end(key)
        return (self._workspace, depth, *key, version, slices.pack(parts))

    async def _flattened(self, view: View, chunked: ChunkedBatch, key: BlockKey) -> list[Slice]:
        """The slices that describe the whole block in `view`, cut into new chunks if there are too many."""
        inode, generation, number = key
        parts = (await self._trees.slices(view, inode, generation, [number]))[number]
        extents = 1 + sum(a.start + a.length < b.start for a, b in pairwise(parts))
        if len(parts) <= max(MAX_SLICES, 2 * extents):
            return parts
        try:
            block = assemble(parts, await self._trees.chunks({part.chunk for part in parts}))
        except PgfsError:
            return parts  # damaged old content, or an unreachable bucket, must not block new writes
        fresh = []
        for start, end in block.filled:
            for length, chunk in chunked.cut(block.data[start:end]):
                fresh.append(Slice(0, start, length, 0, chunk))
                start += length
        return fresh
