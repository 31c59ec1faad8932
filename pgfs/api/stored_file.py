"""Reads ranges of one version of a file, from blocking code."""

import io
import stat
import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future

from pgfs.api.connection import ServerConnection
from pgfs.history.trees import tree_reader
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, Block, block_count, block_spans
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, tip_of
from pgfs.store.trees import Trees

_BLOCKS_PER_QUERY = 2
_BLOCKS_PER_QUERY_OF_A_STREAM = 4
"""Smaller queries overlap better, but object storage charges for each request."""
_BLOCKS_AHEAD = 6
_BLOCKS_KEPT = 16


class StoredFile:
    """What History.open() found at a path. Later changes to the branch do not affect it. Threads may share it.

    It fetches only the blocks that a range touches. A reader who goes on where it stopped also gets the next ones
    ahead, but never more than it has read in that way.
    """

    def __init__(
        self,
        connection: ServerConnection,
        trees: Trees,
        view: View,
        inode: int,
        attributes: Attributes,
        path: str,
        first: Block | None = None,
    ) -> None:
        self.version = tip_of(view)
        self.entry = tree_reader.entry(path, attributes)
        self._connection = connection
        self._file = (trees, view, inode, attributes, path)
        self._target = attributes.target
        self._size = attributes.size if stat.S_ISREG(attributes.mode) else 0
        self._blocks_per_query = _BLOCKS_PER_QUERY
        self._lock = threading.Lock()
        self._blocks: OrderedDict[int, Future[dict[int, Block]]] = OrderedDict()
        """The latest used comes last."""
        if first:
            self._blocks[0] = Future()
            self._blocks[0].set_result({0: first})
        self._in_order = range(0)
        """The bytes that the latest reads have covered without a jump."""

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes from `offset`."""
        joined = io.BytesIO()  # unlike join(), it does not need all pieces at once
        joined.writelines(self.pieces(offset, length))
        return joined.getvalue()

    def pieces(self, offset: int = 0, length: int | None = None) -> Iterator[bytes | bytearray | memoryview]:
        """As read(), one block at a time. A symlink's content is its target, and other kinds of file have none."""
        if self._target:
            yield self._target[offset:][:length]
        end = self._size if length is None else min(offset + length, self._size)
        if offset >= end:
            return
        start = self._in_order.start if offset == self._in_order.stop else offset
        self._in_order = range(start, end)
        limit = min(block_count(end) + ((offset - start) >> BLOCK_BITS), block_count(self._size))
        for number, low, high in block_spans(offset, end):
            yield self._block(number, limit).read(low, high)

    def stream(self) -> Iterator[bytes]:
        """The whole content, in fewer queries than pieces() takes."""
        self._blocks_per_query = _BLOCKS_PER_QUERY_OF_A_STREAM
        return map(bytes, self.pieces())

    def line(self, offset: int) -> bytes:
        """The bytes from `offset` up to and including the next newline."""
        joined, step = io.BytesIO(), 256
        while piece := self.read(offset + joined.tell(), step):
            start, newline, _ = piece.partition(b"\n")
            joined.write(start + newline)
            if newline:
                self._in_order = range(self._in_order.start, offset + joined.tell())
                break
            step = min(4 * step, BLOCK_SIZE)
        return joined.getvalue()

    def forget_blocks(self) -> None:
        self._blocks = OrderedDict()

    def _block(self, number: int, limit: int) -> Block:
        """Also starts fetching the blocks that follow, below `limit`."""
        with self._lock:
            blocks = self._blocks
            for first in range(number, min(number + _BLOCKS_AHEAD, limit)):
                if first in blocks:
                    blocks.move_to_end(first)
                    continue
                following = range(first, min(first + self._blocks_per_query, limit))
                wanted = [n for n in following if n not in blocks]
                blocks |= dict.fromkeys(wanted, self._connection.start(tree_reader.blocks(*self._file, wanted)))
            fetch = blocks[number]
            while len(blocks) > _BLOCKS_KEPT:
                blocks.popitem(last=False)
        try:
            return fetch.result()[number]
        except BaseException:
            self.forget_blocks()  # so that another attempt asks the database again
            raise
