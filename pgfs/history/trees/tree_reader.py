"""Lists and reads the tree at one version."""

import posixpath
import stat
from collections.abc import AsyncIterator
from datetime import datetime

from pgfs.errors import PgfsError, ThinnedError
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, block_count, block_spans
from pgfs.model.clock import NANOSECONDS, as_datetime
from pgfs.model.history import Entry
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.content import slices
from pgfs.store.trees import Trees

_BLOCKS_PER_READ = 8
_KINDS = {
    stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink", stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket", stat.S_IFCHR: "character device", stat.S_IFBLK: "block device",
}  # fmt: skip


async def locate(trees: Trees, view: View, path: str, ref: str) -> tuple[int, Attributes]:
    inode = await trees.find(view, path)
    if inode is None:
        raise PgfsError(
            f"There is nothing at {path} in {ref}.",
            "pgfs ls REF shows what is there, and pgfs log PATH shows when the path existed",
        )
    return inode, (await trees.attributes(view, [inode]))[inode]


async def entries(trees: Trees, view: View, path: str, ref: str) -> list[Entry]:
    """A directory's entries. For any other path, the one entry of that path."""
    inode, attributes = await locate(trees, view, path, ref)
    if not stat.S_ISDIR(attributes.mode):
        return [_entry(path, attributes)]
    listing = sorted(await trees.listing(view, inode), key=lambda entry: entry[0])
    return [_entry(posixpath.join(path, paths.as_text(name)), found) for name, _, found in listing]


async def content(trees: Trees, view: View, inode: int, attributes: Attributes) -> AsyncIterator[bytes]:
    """A file's bytes, or a symlink's target, in pieces."""
    if attributes.target:
        yield attributes.target
    count = block_count(attributes.size) if stat.S_ISREG(attributes.mode) else 0
    for first in range(0, count, _BLOCKS_PER_READ):
        numbers = range(first, min(first + _BLOCKS_PER_READ, count))
        blocks = await trees.blocks(view, inode, attributes.generation, numbers)
        for number in numbers:
            yield bytes(blocks[number].read(0, min(attributes.size - (number << BLOCK_BITS), BLOCK_SIZE)))


async def named_content(
    trees: Trees, view: View, inode: int, attributes: Attributes, path: str
) -> AsyncIterator[bytes]:
    """Like content(), but the error names the path if gc has thinned the file."""
    try:
        async for piece in content(trees, view, inode, attributes):
            yield piece
    except ThinnedError:
        await trees.attributes(view, [inode])  # raises another error if the whole tree is thinned
        raise slices.thinned(path) from None


async def excerpt(trees: Trees, view: View, path: str, ref: str, offset: int, length: int) -> tuple[Entry, bytes]:
    """A range of a file's bytes, fetching only the blocks that it needs. Empty for anything but a regular file."""
    inode, attributes = await locate(trees, view, path, ref)
    end = min(offset + length, attributes.size)
    if end <= offset or not stat.S_ISREG(attributes.mode):
        return _entry(path, attributes), b""
    spans = list(block_spans(offset, end))
    blocks = await trees.blocks(view, inode, attributes.generation, [number for number, _, _ in spans])
    return _entry(path, attributes), b"".join(blocks[number].read(low, high) for number, low, high in spans)


def kind_of(mode: int) -> str:
    return _KINDS[stat.S_IFMT(mode)]


def _entry(path: str, a: Attributes) -> Entry:
    mtime_ns = a.mtime * NANOSECONDS + a.mtime_ns
    try:
        mtime: datetime | None = as_datetime(mtime_ns // 1000)
    except OverflowError:
        mtime = None
    target = None if a.target is None else paths.as_text(a.target)
    name = posixpath.basename(path)
    return Entry(
        name, path, kind_of(a.mode), stat.S_IMODE(a.mode), a.size, mtime, mtime_ns, a.uid, a.gid, a.nlink, target
    )
