"""A file's content, one block at a time."""

from collections.abc import Iterator

from pgfs.model.ranges import Ranges

BLOCK_BITS = 20
BLOCK_SIZE = 1 << BLOCK_BITS


def block_count(size: int) -> int:
    return (size + BLOCK_SIZE - 1) >> BLOCK_BITS


def block_spans(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Splits a stretch of a file into (block, start in it, end in it)."""
    for block in range(start >> BLOCK_BITS, block_count(end)):
        origin = block << BLOCK_BITS
        yield block, max(start - origin, 0), min(end - origin, BLOCK_SIZE)


class Block:
    """Bytes, and which of them were written. The others read as zeros."""

    __slots__ = ("data", "filled")

    def __init__(self) -> None:
        self.data = bytearray()
        self.filled = Ranges()

    def write(self, start: int, data: bytes | bytearray | memoryview) -> None:
        if start >= len(self.data):
            self.data += bytes(start - len(self.data))
            self.data += data
        else:
            self.data[start : start + len(data)] = data
        self.filled.add(start, start + len(data))

    def read(self, start: int, end: int) -> bytearray:
        data = self.data[start:end]
        if len(data) < end - start:
            data += bytes(end - start - len(data))
        return data

    def cut(self, end: int) -> None:
        del self.data[end:]
        self.filled.cut(end)

    def cover_with(self, newer: "Block") -> None:
        for start, end in newer.filled:
            self.write(start, newer.data[start:end])
