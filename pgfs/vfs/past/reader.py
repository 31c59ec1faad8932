"""Reads past trees, with caches and connections of its own, so that this does not slow the present tree."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import trio

from pgfs.config import MIB, Limits
from pgfs.errors import DamageError
from pgfs.model.blocks import Block, block_count, block_spans
from pgfs.model.limits import LAYER_DIRECTORY
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.versions import View
from pgfs.store.pg.database import persist
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.vfs.block_cache import weight
from pgfs.vfs.gate import Gate, Miss
from pgfs.vfs.inode_table import Place
from pgfs.vfs.past.trees import PastTree
from pgfs.vfs.readahead import BLOCKS_PER_LOAD

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
T = TypeVar("T")

_SHARE = 4  # each cache may hold a quarter of what the present tree's may
_UNNAMED_TREES = 64
_FEWEST = 8  # a walk needs a few directories at once, however large they are


class LoadingCache(Generic[K, V]):
    """A bounded cache of values that never change."""

    def __init__(self, gate: Gate, limit: int, weigh: Callable[[V], int] = lambda _: 1) -> None:
        self._gate = gate
        self._limit = limit
        self._weigh = weigh
        self._weight = 0
        self._values: OrderedDict[K, V] = OrderedDict()
        self._loading: dict[K, trio.Event] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._values

    def cached(self, key: K) -> V | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    async def get(self, key: K, load: Callable[[], Awaitable[V]]) -> V:
        """Misses with one key share a load."""
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        return await self._gate.wait(lambda: self._load(key, load))

    def put(self, key: K, value: V) -> None:
        if key in self._values:
            self._values.move_to_end(key)
            return
        self._values[key] = value
        self._weight += self._weigh(value)
        while self._weight > self._limit and len(self._values) > _FEWEST:
            self._weight -= self._weigh(self._values.popitem(last=False)[1])

    async def _load(self, key: K, load: Callable[[], Awaitable[V]]) -> V:
        while key in self._loading:
            await self._loading[key].wait()
        if key in self._values:
            return self._values[key]
        self._loading[key] = trio.Event()
        try:
            value = await load()
            self.put(key, value)
            return value
        finally:
            self._loading.pop(key).set()


class Listing(NamedTuple):
    names: list[bytes]
    entries: dict[bytes, tuple[int, Attributes]]


class PastReader:
    def __init__(self, bridge: Bridge, stored: Trees, gate: Gate, limits: Limits) -> None:
        self._bridge = bridge
        self._stored = stored
        self._gate = gate
        self._limits = limits
        self.forget()

    def forget(self) -> None:
        """Loads that are still running end up in the old caches."""
        gate, limits = self._gate, self._limits
        inodes = limits.cache_inodes // _SHARE
        self._trees = LoadingCache[int, PastTree](gate, _UNNAMED_TREES)
        self._attributes = LoadingCache[tuple[int, int], Attributes](gate, inodes)
        self._places = LoadingCache[tuple[int, int], Place](gate, inodes)
        self._listings = LoadingCache[tuple[int, int], Listing](gate, inodes, lambda listing: len(listing.names) + 1)
        self._blocks = LoadingCache[tuple[int, int, int], Block](gate, limits.cache_mib * MIB // _SHARE, weight)

    async def query(self, work: Callable[[], Awaitable[T]]) -> T:
        """The caller sets the bound."""
        result = await self._bridge.run(persist(work))
        self._gate.note_progress()
        return result

    async def fetch(self, work: Callable[[], Awaitable[T]]) -> T:
        """As query(), with the usual bound."""
        return await self._gate.wait(lambda: self.query(work))

    async def tree(self, version: int) -> PastTree:
        """A tree to read files from, which the kernel is not given."""

        async def load() -> PastTree:
            return PastTree(0, (0, b""), *await self.root(version))

        return await self._trees.get(version, load)

    async def find_all(self, version: int, wanted: Sequence[bytes]) -> dict[bytes, tuple[int, Attributes]]:
        view = (await self.tree(version)).view
        return await self.fetch(lambda: self._stored.find_all(view, wanted))

    async def root(self, version: int) -> tuple[View, Attributes]:
        async def fetch() -> tuple[View, Attributes]:
            view = await self._stored.view(version)
            return view, await self._fetch_attributes(view, ROOT)

        return await self.fetch(fetch)

    async def attributes(self, tree: PastTree, inode: int) -> Attributes:
        if inode == ROOT:
            return tree.root
        return await self._attributes.get(
            (tree.version, inode), lambda: self.query(lambda: self._fetch_attributes(tree.view, inode))
        )

    async def place(self, tree: PastTree, inode: int) -> Place:
        async def load() -> Place:
            return (await self.query(lambda: self._stored.places(tree.view, inode)))[0]

        return await self._places.get((tree.version, inode), load)

    def path(self, tree: PastTree, inode: int) -> bytes:
        """Within the tree. Raises NotYet for a name that is not in the cache."""
        path = b""
        while inode != ROOT:
            if (place := self._places.cached((tree.version, inode))) is None:
                raise Miss(partial(self.place, tree, inode))
            inode, path = place[0], b"/" + place[1] + path
        return path

    async def listing(self, tree: PastTree, directory: int) -> Listing:
        async def load() -> Listing:
            rows = await self.query(lambda: self._stored.listing(tree.view, directory))
            entries = {name: (inode, attributes) for name, inode, attributes in rows}
            return Listing(sorted(entries.keys() - [LAYER_DIRECTORY] * (directory == ROOT)), entries)

        return await self._listings.get((tree.version, directory), load)

    def expect(self, tree: PastTree, place: Place, inode: int, attributes: Attributes) -> None:
        """Keeps what the next requests on a name that was just found will need."""
        self._attributes.put((tree.version, inode), attributes)
        self._places.put((tree.version, inode), place)

    async def read(self, tree: PastTree, inode: int, offset: int, length: int) -> bytes:
        attributes = await self.attributes(tree, inode)
        end = min(offset + length, attributes.size)
        if end <= offset or not attributes.allocated:
            return bytes(max(end - offset, 0))
        spans = block_spans(offset, end)
        return b"".join([(await self._block(tree, inode, attributes, n)).read(low, high) for n, low, high in spans])

    async def _block(self, tree: PastTree, inode: int, attributes: Attributes, number: int) -> Block:
        file, cache = (tree.version, inode), self._blocks

        async def load() -> Block:
            sequential = (*file, number - 1) in cache
            end = min(number + (BLOCKS_PER_LOAD if sequential else 1), block_count(attributes.size))
            numbers = [number, *(n for n in range(number + 1, end) if (*file, n) not in cache)]
            blocks = await self.query(lambda: self._stored.blocks(tree.view, inode, attributes.generation, numbers))
            for ahead in numbers[1:]:
                cache.put((*file, ahead), blocks[ahead])
            return blocks[number]

        return await cache.get((*file, number), load)

    async def _fetch_attributes(self, view: View, inode: int) -> Attributes:
        found = await self._stored.attributes(view, [inode])
        if inode not in found:
            raise DamageError(f"Inode {inode} is not stored.", "pgfs check")
        return found[inode]
