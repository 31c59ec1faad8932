"""Files' bytes in memory: a bounded cache of blocks that never drops an uncommitted write."""

from collections import OrderedDict
from collections.abc import Sequence

from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, Block, BlockKey, block_count, block_spans
from pgfs.model.operations import Attributes, Operation
from pgfs.model.versions import View
from pgfs.store.trees import Trees
from pgfs.util.ranges import Ranges
from pgfs.vfs.gate import NotYet
from pgfs.vfs.inode_table import InodeTable, Origin
from pgfs.vfs.loader import Loader

_BLOCKS_PER_COUNT = 1024
_BLOCK_OVERHEAD = 700
_SMALLEST_LIMIT = 16 * BLOCK_SIZE


class _Cached(Block):
    __slots__ = ("changed_at", "whole")

    def __init__(self, whole: bool) -> None:
        super().__init__()
        self.whole = whole
        """False if it has only the bytes that were written, and the stored block has not been loaded."""
        self.changed_at = 0


class BlockCache:
    def __init__(self, loader: Loader, known: InodeTable, limit: int) -> None:
        self._loader = loader
        self._known = known
        self.limit = max(limit, _SMALLEST_LIMIT)
        self._files: dict[int, dict[int, _Cached]] = {}
        self._by_age: OrderedDict[tuple[int, int], _Cached] = OrderedDict()
        self._bytes = 0
        self._cuts: dict[int, list[tuple[int, int]]] = {}
        """For each file, (version, blocks left) of the truncations that the database may not have yet."""
        self._measured: dict[tuple[int, int], tuple[Attributes, int]] = {}

    def read(self, inode: int, attributes: Attributes, start: int, end: int) -> bytes | bytearray | memoryview:
        parts = [
            self._block(inode, attributes, number, low, high).read(low, high)
            for number, low, high in block_spans(start, end)
        ]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def holes_within(self, inode: int, attributes: Attributes, start: int, end: int) -> int:
        """How many bytes a write to that range would add to the file's allocated size."""
        beyond = max(end - max(start, attributes.size), 0)
        if attributes.allocated == attributes.size or start >= attributes.size:
            return beyond
        return beyond + sum(
            gap_end - gap_start
            for number, low, high in block_spans(start, min(end, attributes.size))
            for gap_start, gap_end in self._block(inode, attributes, number, low, high).filled.gaps(low, high)
        )

    def prepare_cut(self, inode: int, attributes: Attributes, size: int) -> int:
        """Loads the data that truncating to `size` needs, and returns the allocated size afterwards."""
        if size % BLOCK_SIZE:
            self._block(inode, attributes, size >> BLOCK_BITS, 0, BLOCK_SIZE, whole=True)
        if size == 0 or attributes.allocated == attributes.size:
            return size
        measured = self._measured.get((inode, size))
        if measured and measured[0] == attributes:
            return measured[1]
        origins = self._known.origins(inode)

        async def fetch(trees: Trees, view: View) -> int:
            return await _count_filled(trees, [*origins, Origin(view)], inode, attributes.generation, size)

        def keep(total: int, _: int) -> None:
            self._measured[inode, size] = (attributes, total)

        raise self._loader.miss(("allocated", inode, size), fetch, keep, drain_first=True)

    def lacks(self, inode: int, attributes: Attributes, number: int) -> bool:
        """Whether a read of the block would start a load."""
        is_stored = attributes.allocated and (inode, number) not in self._by_age
        return bool(is_stored) and not self._loader.is_loading(("block", inode, number))

    def can_guess(self) -> bool:
        return self._loader.can_guess()

    def guess(self, blocks: Sequence[tuple[int, Attributes, int]]) -> None:
        """Loads blocks that it lacks, in the background."""
        if keys := [(inode, a.generation, number) for inode, a, number in blocks if not self._known.origins(inode)]:
            names = [("block", inode, number) for inode, _, number in keys]
            self._loader.guess(names, lambda trees, view: trees.blocks_of(view, keys), self._keep_all)

    def drop_first(self, inode: int, number: int) -> None:
        if (inode, number) in self._by_age:
            self._by_age.move_to_end((inode, number), last=False)

    def has_room(self) -> bool:
        if self._bytes > self.limit:
            self.trim()
        return self._bytes <= self.limit

    def apply(self, operation: Operation) -> None:
        if operation.data:
            self._write(operation)
        elif operation.kind == "truncate" and operation.attributes.size < operation.old_size:
            self._cut(operation.inode, operation.attributes.size, operation.version)

    def trim(self) -> None:
        settled = self._loader.settled
        self._cuts = {inode: cuts for inode, cuts in self._cuts.items() if cuts[-1][0] > settled}
        excess, victims = self._bytes - self.limit * 31 // 32, []
        if self._bytes > self.limit:
            for key, block in self._by_age.items():
                if block.changed_at <= settled:
                    victims.append(key)
                    if (excess := excess - weight(block)) <= 0:
                        break
        for key in victims:
            self._drop(*key)

    def keep_only(self, inodes: Sequence[int]) -> None:
        for inode in (self._files.keys() | self._cuts.keys()).difference(inodes):
            self.discard(inode)

    def discard(self, inode: int) -> None:
        self._cuts.pop(inode, None)
        for number in list(self._files.get(inode, ())):
            self._drop(inode, number)

    def _write(self, operation: Operation) -> None:
        data, position = operation.data, 0
        for number, low, high in block_spans(operation.offset, operation.offset + len(data)):
            key = (operation.inode, number)
            block = self._by_age.get(key) or self._add(*key, whole=number << BLOCK_BITS >= operation.old_size)
            self._bytes -= len(block.data)
            block.write(low, data[position : position + high - low])
            self._bytes += len(block.data)
            block.changed_at = operation.version
            self._by_age.move_to_end(key)
            if low == 0 and operation.old_size <= number << BLOCK_BITS > self.limit * 5 // 8:
                # The file outgrows the cache. Keep its start: a reader begins there, and the rest can load meanwhile.
                self.drop_first(operation.inode, number - 1)
            position += high - low

    def _cut(self, inode: int, size: int, version: int) -> None:
        left = block_count(size)
        self._measured.pop((inode, size), None)
        self._cuts[inode] = [cut for cut in self._cuts.get(inode, ()) if cut[1] < left] + [(version, left)]
        for number in [number for number in self._files.get(inode, ()) if number >= left]:
            self._drop(inode, number)
        if size % BLOCK_SIZE:
            block = self._files[inode][left - 1]
            self._bytes -= weight(block)
            block.cut(size % BLOCK_SIZE)
            self._bytes += weight(block)
            block.changed_at = version
        if origins := self._known.origins(inode):
            limited = (
                Origin(view, size if limit is None else min(size, limit), number) for view, limit, number in origins
            )
            self._known.by_inode[inode].origins = tuple(limited)
            self._known.by_inode.touch(inode)

    def _block(
        self, inode: int, attributes: Attributes, number: int, start: int, end: int, whole: bool = False
    ) -> Block:
        block = self._by_age.get((inode, number))
        if block and (block.whole or not (whole or block.filled.gaps(start, end))):
            self._by_age.move_to_end((inode, number))
            return block
        if attributes.allocated == 0:
            return self._add(inode, number, whole=True) if whole else Block()
        raise self._miss(inode, attributes, number)

    def _miss(self, inode: int, attributes: Attributes, number: int) -> NotYet:
        origins, key = self._known.origins(inode), (inode, attributes.generation, number)

        async def fetch(trees: Trees, view: View) -> dict[BlockKey, Block]:
            return {key: await _load(trees, view, origins, key)}

        return self._loader.miss(("block", inode, number), fetch, self._keep_all)

    def _keep_all(self, blocks: dict[BlockKey, Block], version: int) -> None:
        self.trim()
        for (inode, _, number), loaded in blocks.items():
            is_cut = any(at > version and left <= number for at, left in self._cuts.get(inode, ()))
            self._keep(inode, number, Block() if is_cut else loaded)

    def _keep(self, inode: int, number: int, loaded: Block) -> None:
        block = self._by_age.get((inode, number)) or self._add(inode, number, whole=False)
        if not block.whole:
            self._bytes -= weight(block)
            loaded.cover_with(block)
            block.data, block.filled, block.whole = loaded.data, loaded.filled, True
            self._bytes += weight(block)
        self._by_age.move_to_end((inode, number))

    def _add(self, inode: int, number: int, whole: bool) -> _Cached:
        block = self._by_age[inode, number] = self._files.setdefault(inode, {})[number] = _Cached(whole)
        self._bytes += weight(block)
        return block

    def _drop(self, inode: int, number: int) -> None:
        self._bytes -= weight(self._by_age.pop((inode, number)))
        del self._files[inode][number]
        if not self._files[inode]:
            del self._files[inode]


def weight(block: Block) -> int:
    return len(block.data) + _BLOCK_OVERHEAD


async def _load(trees: Trees, view: View, origins: Sequence[Origin], key: BlockKey) -> Block:
    """A block as the view has it, over whatever the file had before a rollback took it away."""
    block = (await trees.blocks_of(view, [key]))[key]
    for origin in reversed(origins):
        then = (origin.inode or key[0], *key[1:])
        older = (await trees.blocks_of(origin.view, [then]))[then]
        if origin.size_limit is not None:
            older.cut(max(origin.size_limit - (key[2] << BLOCK_BITS), 0))
        older.cover_with(block)
        block = older
    return block


async def _count_filled(trees: Trees, layers: Sequence[Origin], inode: int, generation: int, size: int) -> int:
    """How many of a file's first `size` bytes are not holes."""
    filled = Ranges()
    for view, size_limit, then in layers:
        end = size if size_limit is None else min(size, size_limit)
        numbers = [n for n in await trees.written_blocks(then or inode, generation) if n < block_count(size)]
        for first in range(0, len(numbers), _BLOCKS_PER_COUNT):
            found = await trees.slices(view, then or inode, generation, numbers[first : first + _BLOCKS_PER_COUNT])
            for number, parts in found.items():
                for part in parts:
                    start = (number << BLOCK_BITS) + part.start
                    filled.add(start, min(start + part.length, end))
    return sum(end - start for start, end in filled)
