"""A file's content, in blocks of 1 MiB."""

from collections.abc import Iterator

from pgfs.util.ranges import Ranges

BLOCK_BITS = 20
BLOCK_SIZE = 1 << BLOCK_BITS

BlockKey = tuple[int, int, int]
"""(inode, generation, block)."""


def block_count(size: int) -> int:
    return (size + BLOCK_SIZE - 1) >> BLOCK_BITS


def block_spans(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Splits a stretch of a file into (block, start in it, end in it)."""
    for block in range(start >> BLOCK_BITS, block_count(end)):
        origin = block << BLOCK_BITS
        yield block, max(start - origin, 0), min(end - origin, BLOCK_SIZE)


class Block:
    """One block's bytes, and which ranges of them were written. The rest read as zeros."""

    __slots__ = ("data", "filled")

    def __init__(self) -> None:
        self.data: bytes | bytearray = b""
        """Immutable until it is written again, so that most blocks are never copied."""
        self.filled = Ranges()

    def write(self, start: int, data: bytes | bytearray | memoryview) -> None:
        if start == 0 and len(data) >= len(self.data):
            self.data = bytes(data)
        else:
            mutable = self._mutable()
            if start > len(mutable):
                mutable += bytes(start - len(mutable))
            mutable[start : start + len(data)] = data
        self.filled.add(start, start + len(data))

    def read(self, start: int, end: int) -> bytes | bytearray | memoryview:
        if end > len(self.data):
            return self.data[start:end].ljust(end - start, b"\0")
        return memoryview(self.data)[start:end] if isinstance(self.data, bytes) else self.data[start:end]

    def cut(self, end: int) -> None:
        del self._mutable()[end:]
        self.filled.cut(end)

    def cover_with(self, newer: "Block") -> None:
        for start, end in newer.filled:
            self.write(start, newer.data[start:end])

    def _mutable(self) -> bytearray:
        if not isinstance(self.data, bytearray):
            self.data = bytearray(self.data)
        return self.data
