"""Reads a whole tree from the database, in large queries. Threads fetch content ahead of the reader."""

import itertools
import stat
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from pgfs.errors import DamageError
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_BITS
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.content import chunks, keyring
from pgfs.store.content.file_content import Body, FileContent, has_lost
from pgfs.store.content.slices import Slice, thinned
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.transfer.source_items import depth_first
from pgfs.util.overlap import one_ahead, two_at_once

T = TypeVar("T")
Pieces = Iterator[tuple[int, memoryview]]
"""A file's content as (offset, bytes), in order. The gaps between the pieces are holes."""
Fetch = Callable[[set[bytes]], dict[bytes, bytes]]
"""Returns the verified content of chunks, by hash."""

_ENTRIES_PER_LOAD, _EVENTS_PER_PAGE, _BYTES_PER_READ = 2000, 2000, 4 << 20


class BlockingDatabase(Protocol):
    """A database for synchronous code: call() runs a coroutine, and waits for its result."""

    @property
    def database(self) -> Database: ...

    def call(self, work: Coroutine[Any, Any, T]) -> T: ...


class StoredEntry(NamedTuple):
    path: bytes
    inode: int
    attributes: Attributes
    first_name: bytes | None
    """For a hard link to a file that is listed earlier, the path of that first entry."""


class StoredTree:
    """The tree below the inode `top`, at one version. It holds all entries in memory, and streams their content.

    Every path is checked as it is listed, so a damaged database cannot make a writer leave its destination.
    """

    def __init__(
        self, connection: BlockingDatabase, workspace: int, view: View, top: int, attributes: Attributes
    ) -> None:
        self._call, self._view = connection.call, view
        self._trees = Trees(connection.database, workspace, lists_layer=False)
        self._database, self._workspace = connection.database, workspace
        self._content = FileContent(connection.database, workspace)
        self.entries = self._call(self._list(top, attributes))
        """In depth-first order, starting with the top."""

    @property
    def size(self) -> int:
        return sum(e.attributes.size for e in self.entries if e.first_name is None and stat.S_ISREG(e.attributes.mode))

    def leave_out(self, is_left_out: Callable[[bytes], bool]) -> None:
        self.entries = _linked([entry[:3] for entry in self.entries if not is_left_out(entry.path)])

    def bodies(self, entries: Sequence[StoredEntry]) -> Iterator[tuple[StoredEntry, Body]]:
        """Yields each entry with its slices. A file with hard links has them only under its first name."""
        parts = (entries[first : first + _ENTRIES_PER_LOAD] for first in range(0, len(entries), _ENTRIES_PER_LOAD))
        return itertools.chain.from_iterable(two_at_once(self._load_bodies, parts))

    def read(self, entries: Sequence[StoredEntry] | None = None) -> Iterator[tuple[StoredEntry, Body, Pieces]]:
        """As bodies(), by default of all entries, and with the content. Read the pieces before the next entry."""
        return with_content(map(_whole, self.bodies(self.entries if entries is None else entries)), self._chunks)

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

    def _load_bodies(self, entries: Sequence[StoredEntry]) -> list[tuple[StoredEntry, Body]]:
        files = [(e.inode, e.attributes) for e in entries if stat.S_ISREG(e.attributes.mode) and e.first_name is None]
        bodies = dict(
            zip((inode for inode, _ in files), self._call(self._content.load(self._view, files)), strict=True)
        )
        return [(entry, bodies.pop(entry.inode, {})) for entry in entries]

    def _chunks(self, hashes: set[bytes]) -> dict[bytes, bytes]:
        """Verifies them in the calling thread, so the event loop can receive the next ones meanwhile."""
        database, workspace = self._database, self._workspace
        stored = self._call(chunks.fetch(database, workspace, sorted(hashes), self._view, at_once=True))
        cipher = self._call(keyring.cipher(database, workspace))
        return {digest: cipher.decode(digest, data) for digest, data in stored.items()}


def _whole(file: tuple[StoredEntry, Body]) -> tuple[StoredEntry, Body]:
    if has_lost(file[1]):
        raise thinned(paths.spelled(file[0].path), "choose a directory without that file, or a later ref")
    return file


def with_content(files: Iterable[tuple[T, Body]], fetch: Fetch) -> Iterator[tuple[T, Body, Pieces]]:
    """Adds to each file and its body the pieces, which must be read before the next file."""
    stream = itertools.chain.from_iterable(two_at_once(lambda page: _filled(page, fetch), one_ahead(_pages(files))))
    for file, body, count in stream:
        pieces = itertools.islice(stream, count)
        yield file, body, pieces
        for _ in pieces:
            continue


def _pages(files: Iterable[tuple[T, Body]]) -> Iterator[list[Any]]:
    """Yields a flat stream in pages: for each file, (file, body, number of pieces), followed by those pieces."""
    page: list[Any] = []
    size = 0
    for file, body in files:
        page.append((file, body, sum(map(len, body.values()))))
        for number, parts in body.items():
            for part in parts:
                page.append(((number << BLOCK_BITS) + part.start, part))
                size += part.length + part.skip
                if size >= _BYTES_PER_READ or len(page) >= _EVENTS_PER_PAGE:
                    yield page
                    page, size = [], 0
        if len(page) >= _EVENTS_PER_PAGE:
            yield page
            page, size = [], 0
    yield page


def _filled(page: list[Any], fetch: Fetch) -> list[Any]:
    """Fetches the page's chunks, and replaces each (offset, slice) by (offset, bytes)."""
    found = fetch({event[1].chunk for event in page if len(event) == 2})
    return [(event[0], _piece(event[1], found)) if len(event) == 2 else event for event in page]


def _linked(found: list[tuple[bytes, int, Attributes]]) -> list[StoredEntry]:
    """Builds the entries, and gives each further hard link of a file the path of the first."""
    entries: list[StoredEntry] = []
    first_names: dict[int, bytes] = {}
    for path, inode, a in found:
        entries.append(StoredEntry(path, inode, a, first_names.get(inode)))
        if a.nlink > 1:
            first_names.setdefault(inode, path)
    return entries


def _piece(part: Slice, found: dict[bytes, bytes]) -> memoryview:
    piece = memoryview(found[part.chunk])[part.skip : part.skip + part.length]
    if len(piece) != part.length:
        raise DamageError(f"A slice reaches beyond chunk {part.chunk.hex()}.", "pgfs check")
    return piece
