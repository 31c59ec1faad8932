"""Lists and reads the tree at one version."""

import errno
import posixpath
import stat
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime

from pgfs.errors import PathError, ThinnedError, path_error
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS, BLOCK_SIZE, Block, block_count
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
        raise absent(path, ref)
    return inode, (await trees.attributes(view, [inode]))[inode]


def absent(path: str, ref: str) -> PathError:
    return path_error(
        errno.ENOENT,
        f"There is nothing at {path} in {ref}.",
        "pgfs ls REF shows what is there, and pgfs log PATH shows when the path existed",
    )


async def entries(trees: Trees, view: View, path: str, ref: str) -> list[Entry]:
    """A directory's entries. For any other path, the one entry of that path."""
    inode, attributes = await locate(trees, view, path, ref)
    if not stat.S_ISDIR(attributes.mode):
        return [entry(path, attributes)]
    listing = sorted(await trees.listing(view, inode), key=lambda found: found[0])
    return [entry(posixpath.join(path, paths.as_text(name)), found) for name, _, found in listing]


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
    async with _naming_if_thinned(trees, view, inode, path):
        async for piece in content(trees, view, inode, attributes):
            yield piece


async def blocks(
    trees: Trees, view: View, inode: int, attributes: Attributes, path: str, numbers: Sequence[int]
) -> dict[int, Block]:
    async with _naming_if_thinned(trees, view, inode, path):
        return await trees.blocks(view, inode, attributes.generation, numbers)


@asynccontextmanager
async def _naming_if_thinned(trees: Trees, view: View, inode: int, path: str) -> AsyncIterator[None]:
    try:
        yield
    except ThinnedError:
        await trees.attributes(view, [inode])  # raises another error if the whole tree is thinned
        raise slices.thinned(path) from None


def kind_of(mode: int) -> str:
    return _KINDS[stat.S_IFMT(mode)]


def entry(path: str, a: Attributes) -> Entry:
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
