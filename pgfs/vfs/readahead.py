"""Guesses which content will be read next: the rest of a file, and the other files of its directory."""

import stat
from collections import OrderedDict

from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count
from pgfs.model.operations import Attributes
from pgfs.vfs.block_cache import BlockCache
from pgfs.vfs.inode_table import InodeTable
from pgfs.vfs.prefetch import PrefetchBudget
from pgfs.vfs.tree_cache import TreeCache, position_after

BLOCKS_PER_LOAD = 4
_FARTHEST_BLOCKS = 16
_STREAMS, _DIRECTORIES = 64, 16
_LARGEST_DIRECTORY = 50_000


class ReadAhead:
    def __init__(self, tree: TreeCache, content: BlockCache, known: InodeTable) -> None:
        self._tree = tree
        self._content = content
        self._known = known
        self._streams: OrderedDict[int, tuple[int, int]] = OrderedDict()
        """For each large file, the block that was read last, and how many in a row came before it."""
        self._unread: OrderedDict[int, list[int]] = OrderedDict()
        """For each directory, the entries that have not been considered yet, last first."""
        self._budget = PrefetchBudget()

    def note(self, inode: int, attributes: Attributes, offset: int) -> None:
        """Call before each read."""
        if attributes.size > BLOCK_SIZE:
            self._follow_stream(inode, attributes, offset >> BLOCK_BITS)
        elif offset == 0 and inode in self._budget.guessed:
            if self._budget.confirm(inode):
                self._load_neighbours(inode)
        elif offset == 0 and self._content.lacks(inode, attributes, 0):
            self._budget.earn()
            self._load_neighbours(inode)

    def _follow_stream(self, inode: int, attributes: Attributes, number: int) -> None:
        last, run = self._streams.get(inode, (-2, 0))
        if number in (last, last - 1):
            return
        run = run + 1 if number == last + 1 else 0
        self._streams[inode] = (number, run)
        self._streams.move_to_end(inode)
        if len(self._streams) > _STREAMS:
            self._streams.popitem(last=False)
        if run > 2:  # the kernel has it now, and a file that is larger than the cache must not flush it
            self._content.drop_first(inode, number - 2)
        if run and self._content.can_guess():
            reach = min(BLOCKS_PER_LOAD * run, _FARTHEST_BLOCKS, self._content.limit // BLOCK_SIZE // 4)
            count = block_count(attributes.size)
            ahead = range(number + 1, min(number + 1 + reach, count))
            wanted = [n for n in ahead if self._content.lacks(inode, attributes, n)][:BLOCKS_PER_LOAD]
            if wanted and (len(wanted) == BLOCKS_PER_LOAD or wanted[0] == number + 1 or wanted[-1] == count - 1):
                self._content.guess([(inode, attributes, n) for n in wanted])

    def _load_neighbours(self, inode: int) -> None:
        known = self._known.by_inode.get(inode)
        if not (known and known.place and self._content.can_guess()):
            return
        unread = self._unread.get(directory := known.place[0])
        if unread is None:
            listing = self._tree.cached_listing(directory) or {}
            names = sorted(listing, key=position_after, reverse=True) if len(listing) < _LARGEST_DIRECTORY else []
            unread = self._unread[directory] = [listing[name] for name in names]
            if len(self._unread) > _DIRECTORIES:
                self._unread.popitem(last=False)
        wanted: dict[int, Attributes] = {}
        room = BLOCKS_PER_LOAD * BLOCK_SIZE // 2
        while unread and len(wanted) < self._budget.balance and room > 0:
            a = self._tree.cached_attributes(other := unread.pop())
            is_small = a is not None and stat.S_ISREG(a.mode) and a.size <= BLOCK_SIZE // 2
            if a and is_small and other != inode and self._content.lacks(other, a, 0):
                wanted[other] = a
                room -= a.size
        if wanted:
            self._budget.spend(wanted)
            self._content.guess([(other, a, 0) for other, a in wanted.items()])
