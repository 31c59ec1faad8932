"""Reads a whole stored tree in bulk. The next content is fetched while the last is used."""

import itertools
import stat
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

from pgfs.errors import DamageError
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.content.file_content import Body, FileContent, has_lost
from pgfs.store.content.slices import Slice, thinned
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.transfer.source_items import depth_first

T = TypeVar("T")
Pieces = Iterator[tuple[int, memoryview]]
"""(offset, bytes), in order. What lies between them is holes."""

_ENTRIES_PER_LOAD, _SLICES_PER_READ, _BYTES_PER_READ = 2000, 2000, 8 << 20


class BlockingDatabase(Protocol):
    """The database, from synchronous code."""

    @property
    def database(self) -> Database: ...

    def call(self, work: Coroutine[Any, Any, T]) -> T: ...


class StoredEntry(NamedTuple):
    path: bytes
    inode: int
    attributes: Attributes
    first_name: bytes | None
    """The path of an earlier entry of the same file."""


class StoredTree:
    def __init__(self, reach: BlockingDatabase, workspace: int, view: View, top: int, attributes: Attributes) -> None:
        self._call, self._view = reach.call, view
        self._trees, self._bodies = (
            Trees(reach.database, workspace, lists_layer=False),
            FileContent(reach.database, workspace),
        )
        self.entries = self._call(self._list(top, attributes))
        """Depth first, from the top."""

    @property
    def size(self) -> int:
        return sum(e.attributes.size for e in self.entries if e.first_name is None and stat.S_ISREG(e.attributes.mode))

    def leave_out(self, is_left_out: Callable[[bytes], bool]) -> None:
        self.entries = _linked([entry[:3] for entry in self.entries if not is_left_out(entry.path)])

    def read(
        self, needs_bytes: Callable[[StoredEntry, Body], bool] = lambda *_: True
    ) -> Iterator[tuple[StoredEntry, Body, Pieces]]:
        """Only a file's first name comes with its content."""
        stream = itertools.chain.from_iterable(_ahead(self._pages(needs_bytes)))
        for entry, body, count in stream:
            pieces = itertools.islice(stream, count)
            yield entry, body, pieces
            for _ in pieces:
                continue

    async def _list(self, top: int, attributes: Attributes) -> list[StoredEntry]:
        found, directories, seen = [(b"", top, attributes)], {b""}, {top}
        if stat.S_ISDIR(attributes.mode):
            async for page in self._trees.walk(self._view, top):
                for path, inode, a in page:
                    parent, name = paths.split(path)
                    if parent not in directories or name in (b"", b".", b"..") or b"\0" in name or inode in seen:
                        raise DamageError(
                            f"The stored tree has the impossible path {paths.spelled(path)}.", "pgfs check"
                        )
                    if stat.S_ISDIR(a.mode):
                        directories.add(path)
                        seen.add(inode)
                found += page
        found.sort(key=lambda entry: depth_first(entry[0]))
        return _linked(found)

    def _pages(self, needs_bytes: Callable[[StoredEntry, Body], bool]) -> Iterator[list[Any]]:
        """Each entry with its body and its number of pieces, and then those pieces."""
        page: list[Any] = []
        size = 0
        for first in range(0, len(self.entries), _ENTRIES_PER_LOAD):
            for entry, body in self._with_bodies(self.entries[first : first + _ENTRIES_PER_LOAD]):
                blocks = body if body and needs_bytes(entry, body) else {}
                if has_lost(blocks):
                    raise thinned(paths.spelled(entry.path), "give a directory that does not hold it, or a later ref")
                page.append((entry, body, sum(map(len, blocks.values()))))
                for number, parts in blocks.items():
                    for part in parts:
                        page.append(((number << BLOCK_BITS) + part.start, part))
                        size += max(part.length, _BYTES_PER_READ // _SLICES_PER_READ) + part.skip
                        if size >= _BYTES_PER_READ:
                            yield self._filled(page)
                            page, size = [], 0
            yield self._filled(page)
            page, size = [], 0

    def _with_bodies(self, entries: Sequence[StoredEntry]) -> list[tuple[StoredEntry, Body]]:
        files = [(e.inode, e.attributes) for e in entries if stat.S_ISREG(e.attributes.mode) and e.first_name is None]
        bodies = dict(zip((inode for inode, _ in files), self._call(self._bodies.load(self._view, files)), strict=True))
        return [(entry, bodies.pop(entry.inode, {})) for entry in entries]

    def _filled(self, page: list[Any]) -> list[Any]:
        chunks = self._call(self._trees.chunks({event[1].chunk for event in page if len(event) == 2}, self._view))
        return [(event[0], _piece(event[1], chunks)) if len(event) == 2 else event for event in page]


def _linked(found: list[tuple[bytes, int, Attributes]]) -> list[StoredEntry]:
    entries: list[StoredEntry] = []
    first_names: dict[int, bytes] = {}
    for path, inode, a in found:
        entries.append(StoredEntry(path, inode, a, first_names.get(inode)))
        if a.nlink > 1:
            first_names.setdefault(inode, path)
    return entries


def _piece(part: Slice, chunks: dict[bytes, bytes]) -> memoryview:
    piece = memoryview(chunks[part.chunk])[part.skip : part.skip + part.length]
    if len(piece) != part.length:
        raise DamageError(f"A slice reaches beyond chunk {part.chunk.hex()}.", "pgfs check")
    return piece


def _ahead(pages: Iterator[list[T]]) -> Iterator[list[T]]:
    worker = ThreadPoolExecutor(1)
    try:
        following = worker.submit(next, pages, None)
        while (page := following.result()) is not None:
            following = worker.submit(next, pages, None)
            yield page
    finally:
        worker.shutdown(wait=False)
