"""Turns a batch's writes and truncations into chunks and rows of blocks."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from pgfs.errors import PgfsError
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, BlockKey, block_count, block_spans
from pgfs.model.operations import Operation
from pgfs.model.versions import View
from pgfs.store.content import slices
from pgfs.store.content.ciphers import Buffer, Cipher
from pgfs.store.content.slices import HOLE, Slice
from pgfs.store.log.rows import Rows
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees, assemble

MAX_DEPTH = 15
"""A block with more rows beneath it than this gets a row that stands alone."""
MAX_SLICES = 512
"""If that row needed more slices than this, the block is cut into chunks afresh."""

_REMEMBERED_DEPTHS = 20_000


class ChunkedBatch:
    """One batch's chunks and slices, as they are gathered."""

    def __init__(self, cipher: Cipher, operations: list[Operation]) -> None:
        """Needs no database, so it can be done while the batch before is committed."""
        self._cipher = cipher
        self.chunks: dict[bytes, Buffer] = {}
        """As their rows hold them."""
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
        """Stores the data as chunks, and yields each one's length and hash."""
        for digest, piece in self._cipher.pieces(data):
            self.chunks[digest] = self._cipher.encode(digest, piece)
            yield len(piece), digest

    def _add_run(self, writes: list[Operation]) -> None:
        """Writes that follow one another are cut as one, so that chunks do not depend on a program's buffer."""
        chunks = self.cut(b"".join([write.data for write in writes]))
        chunk_start = chunk_end = writes[0].offset
        for write in writes:
            position, end = write.offset, write.offset + len(write.data)
            while position < end:
                if position == chunk_end:
                    length, chunk = next(chunks)
                    chunk_start, chunk_end = chunk_end, chunk_end + length
                block, start = divmod(position, BLOCK_SIZE)
                length = min(end - position, chunk_end - position, BLOCK_SIZE - start)
                part = Slice(write.version, start, length, position - chunk_start, chunk)
                self.slices[write.inode, write.attributes.generation, block].append(part)
                position += length


class ContentWriter:
    """Serves one writer. What it remembers holds only while each batch that it built was committed."""

    def __init__(self, database: Database, workspace: int) -> None:
        self._database = database
        self._workspace = workspace
        self._trees = Trees(database, workspace)
        self._depths: OrderedDict[BlockKey, int] = OrderedDict()

    async def rows(self, view: View, operations: list[Operation], cuts: ChunkedBatch) -> tuple[Rows, Rows]:
        """The rows of blocks and of chunks, for operations that follow the view."""
        for op in operations:
            file = (op.inode, op.attributes.generation)
            if op.data:
                for block, _, _ in block_spans(op.offset, op.offset + len(op.data)):
                    # Beyond the end of a file, everything is a hole already.
                    cuts.standing_alone.setdefault((*file, block), block << BLOCK_BITS >= op.old_size)
            elif op.kind == "truncate" and 0 < op.attributes.size < op.old_size:
                await self._shrink(cuts, op)

        await self._recall_depths(view, [key for key, alone in cuts.standing_alone.items() if not alone])
        blocks = [await self._row(view, cuts, key) for key in sorted(cuts.slices)]
        while len(self._depths) > _REMEMBERED_DEPTHS:
            self._depths.popitem(last=False)
        return blocks, [(self._workspace, digest, cuts.chunks[digest]) for digest in sorted(cuts.chunks)]

    async def _shrink(self, cuts: ChunkedBatch, op: Operation) -> None:
        file, size = (op.inode, op.attributes.generation), op.attributes.size
        first = size >> BLOCK_BITS
        written = set(await self._trees.written_blocks(*file, first))
        written.update(key[2] for key in cuts.standing_alone if key[:2] == file)
        for block in written:
            if first <= block < block_count(op.old_size):
                start = max(size - (block << BLOCK_BITS), 0)
                cuts.standing_alone.setdefault((*file, block), start == 0)
                cuts.slices[(*file, block)].append(Slice(op.version, start, BLOCK_SIZE - start, 0, HOLE))

    async def _recall_depths(self, view: View, keys: list[BlockKey]) -> None:
        if unknown := [key for key in keys if key not in self._depths]:
            rows = await self._database.fetch(
                "select i, g, b, (select count(*) - 1 from pgfs_data.block_rows($1, i, g, b, $2))"
                " from unnest($3::bigint[], $4::bigint[], $5::bigint[]) wanted(i, g, b)",
                self._workspace, view, *zip(*unknown, strict=True),
            )  # fmt: skip
            self._depths.update(((row[0], row[1], row[2]), row[3]) for row in rows)

    async def _row(self, view: View, cuts: ChunkedBatch, key: BlockKey) -> tuple[object, ...]:
        parts = sorted(cuts.slices[key])
        version = parts[0].version
        depth = 0 if cuts.standing_alone[key] else self._depths[key] + 1
        if depth > MAX_DEPTH:
            beneath = await self._flattened(view, cuts, key)
            parts, depth = [part._replace(version=version) for part in beneath] + parts, 0
        self._depths[key] = depth
        self._depths.move_to_end(key)
        return (self._workspace, depth, *key, version, slices.pack(parts))

    async def _flattened(self, view: View, cuts: ChunkedBatch, key: BlockKey) -> list[Slice]:
        inode, generation, number = key
        parts = (await self._trees.slices(view, inode, generation, [number]))[number]
        stretches = 1 + sum(a.start + a.length < b.start for a, b in pairwise(parts))
        if len(parts) <= max(MAX_SLICES, 2 * stretches):
            return parts
        try:
            block = assemble(parts, await self._trees.chunks({part.chunk for part in parts}))
        except PgfsError:
            return parts  # old content that is damaged, or in a store that is away, must not hold up new writes
        fresh = []
        for start, end in block.filled:
            for length, chunk in cuts.cut(block.data[start:end]):
                fresh.append(Slice(0, start, length, 0, chunk))
                start += length
        return fresh
