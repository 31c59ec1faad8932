"""Loads several trees side by side, skipping the subtrees that are the same in all of them."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple, Protocol

from pgfs.history.trees.nodes import Contents, Node, Tree
from pgfs.model import database_files
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.versions import View
from pgfs.store.content.file_content import FileContent
from pgfs.store.pg.database import Database
from pgfs.store.trees import Entries, Trees

Listing = dict[bytes, Node]

_DIRECTORIES_AT_ONCE = 200


class Pruner(Protocol):
    """Tells ChangedSubtrees.load() where not to descend."""

    async def enter(self, directories: dict[bytes, list[Listing | None]]) -> None:
        """Receives each directory's full listing in every tree, before prunes() is asked about its entries."""

    async def prunes(self, path: bytes, node: Node) -> bool: ...


class _Position(NamedTuple):
    path: bytes
    nodes: Sequence[Node | None]
    is_aligned: bool
    """The compared trees have the same inodes from the top down to here."""


class ChangedSubtrees:
    """Loads nodes for an edit. After narrow(), load() costs about as much as the trees differ.

    A database's side files are left out of the trees, and attached to the database's node instead.
    """

    def __init__(
        self,
        database: Database,
        workspace: int,
        lists_layer: bool = True,
        on_listed: Callable[[View, dict[int, Entries]], None] = lambda *_: None,
    ) -> None:
        """`on_listed` receives the listings that load() reads, except the root's, which may lack the layer."""
        self._on_listed = on_listed
        self.trees = Trees(database, workspace, lists_layer)
        self.contents = Contents(FileContent(database, workspace))
        self._touched: set[int] | None = None
        self._twins: dict[View, tuple[View, set[int]]] = {}
        """For a tree, the one that it is nearly the same as, and the inodes that may differ between the two."""

    def unnarrowed(self) -> "ChangedSubtrees":
        """A copy that can load any tree."""
        other = copy.copy(self)
        other._touched, other._twins = None, {}
        return other

    async def narrow(self, views: Sequence[View]) -> None:
        """Finds the inodes that may differ among these trees. Afterwards this object must not compare other trees."""
        self._touched = await self.trees.touched(views)

    async def pair(self, view: View, twin: View) -> None:
        """For two trees that differ little. Where they are the same, the twin gets nodes of `view`.

        So those directories are listed once, and those files are known to be the same without reading them.
        """
        self._twins[twin] = view, await self.trees.touched([view, twin])

    async def widen(self, views: Sequence[View], nodes: Collection[Node]) -> None:
        """Makes `is_shared` of these nodes hold for more trees than narrow() was given."""
        if any(node.is_pruned for node in nodes):  # what lies below it may be compared later
            self._touched = touched = await self.trees.touched(views)
        else:
            self._touched = None
            touched = await self.trees.stamped(views, {node.inode for node in nodes if not node.is_directory})
            touched.update(node.inode for node in nodes if node.is_directory)
        for node in nodes:
            node.is_shared &= node.inode not in touched

    async def find(self, view: View, paths: Sequence[bytes]) -> Tree:
        found = await self.trees.find_all(view, paths)
        return {path: self.node(view, *found[path]) for path in found}

    async def find_with_databases(
        self, views: Sequence[View], paths: Collection[bytes]
    ) -> tuple[set[bytes], list[Tree]]:
        """Replaces the path of a database's side file by the database's. Returns those paths, and each tree's nodes."""
        mains = {path: database_files.main_of(path) or path for path in paths}
        wanted = list({*paths, *(each for main in mains.values() if main for each in database_files.files_of(main))})
        trees = [await self.find(view, wanted) if wanted else {} for view in views]
        databases = await self._gather_databases(trees)
        return {main if main in databases else path for path, main in mains.items()}, trees

    async def roots(self, views: Sequence[View]) -> list[Node]:
        return [self.node(view, ROOT, (await self.trees.attributes(view, [ROOT]))[ROOT]) for view in views]

    async def load(
        self,
        tops: Sequence[Node | None],
        pruner: Pruner | None = None,
        first: int = 0,
        ways: Container[bytes] | None = None,
        without: bytes | None = None,
    ) -> list[Tree]:
        """A tree for each top, with paths relative to it. With `ways`, it has only those paths. It lacks `without`.

        A subtree is left out if it is the same in all trees from the `first` on, whatever the others have there.
        """
        found: list[Tree] = [{b"": top} if top else {} for top in tops]
        waiting = [_Position(b"", tops, _is_one_inode(tops[first:]))]
        while waiting:
            places = [p for p in waiting[-_DIRECTORIES_AT_ONCE:] if not _is_unchanged(p.is_aligned, p.nodes[first:])]
            del waiting[-_DIRECTORIES_AT_ONCE:]
            listings = await self._listings(places, tops)
            if pruner:
                await pruner.enter(listings)
            for place in places:
                sides = [listing or {} for listing in listings[place.path]]
                for name in sorted(set().union(*sides)):
                    nodes = [side.get(name) for side in sides]
                    is_aligned = place.is_aligned and _is_one_inode(nodes[first:])
                    if _is_unchanged(is_aligned, nodes[first:]) or (ways and place.path + b"/" + name not in ways):
                        continue
                    if (child := _Position(place.path + b"/" + name, nodes, is_aligned)).path == without:
                        continue
                    for tree, node in zip(found, nodes, strict=True):
                        if node:
                            node.is_pruned = pruner is not None and await pruner.prunes(child.path, node)
                            tree[child.path] = node
                    if any(node and node.is_directory and not node.is_pruned for node in nodes):
                        waiting.append(child._replace(nodes=[None if n and n.is_pruned else n for n in nodes]))
        return found

    async def _listings(
        self, places: list[_Position], tops: Sequence[Node | None]
    ) -> dict[bytes, list[Listing | None]]:
        listings: dict[bytes, list[Listing | None]] = {place.path: [None] * len(tops) for place in places}
        read: dict[View, dict[int, Entries]] = {}
        wanted: defaultdict[View, list[int]] = defaultdict(list)
        directories = [
            (place.path, side, top.view, node.inode)
            for side, top in enumerate(tops)
            for place in places
            if top and (node := place.nodes[side]) and node.is_directory
        ]
        for _, _, view, inode in directories:
            wanted[self._holder(view, inode)].append(inode)

        async def fill(view: View) -> None:
            read[view] = await self.trees.listings(view, list(dict.fromkeys(wanted[view])))
            self._on_listed(view, {inode: entries for inode, entries in read[view].items() if inode != ROOT})

        if len(places) == _DIRECTORIES_AT_ONCE:  # fewer are not worth more connections
            await asyncio.gather(*map(fill, wanted))
        else:
            for view in wanted:
                await fill(view)
        for path, side, view, inode in directories:
            entries = read[self._holder(view, inode)][inode]
            listings[path][side] = {name: self.node(view, child, a) for name, child, a in entries}
        for place in places:
            await self._gather_databases([listing for listing in listings[place.path] if listing is not None])
        return listings

    async def _gather_databases(self, listings: Sequence[Listing]) -> set[bytes]:
        """Moves each database's side files from the listings into its node. Returns the databases' names."""
        found = set()
        for main in {
            database_files.main_of(name)
            for listing in listings
            for name in listing
            if name.endswith(database_files.SUFFIXES)
        }:
            if main is None or not any(main in listing for listing in listings):
                continue
            units = [
                {name: node for name in database_files.files_of(main) if (node := listing.get(name)) and node.is_file}
                for listing in listings
            ]
            nodes = [node for unit in units for node in unit.values()]
            if not await self.contents.of_databases(nodes):
                continue
            found.add(main)
            is_alike = len({tuple(node.inode for node in unit.values()) for unit in units}) == 1
            is_shared = is_alike and all(node.is_shared for node in nodes)
            for listing, unit in zip(listings, units, strict=True):
                sides = {name[len(main) :]: listing.pop(name) for name in unit if name != main}
                if node := unit.get(main):
                    node.side_files, node.is_shared = sides, is_shared
        return found

    def node(self, view: View, inode: int, attributes: Attributes) -> Node:
        is_shared = self._touched is not None and inode not in self._touched
        return Node(inode, attributes, self._holder(view, inode), is_shared)

    def _holder(self, view: View, inode: int) -> View:
        """The view through which to read an inode of this tree."""
        twin = self._twins.get(view) if self._twins else None
        return twin[0] if twin and inode not in twin[1] else view


def _is_one_inode(nodes: Sequence[Node | None]) -> bool:
    return len({node and node.inode for node in nodes}) == 1


def _is_unchanged(is_aligned: bool, nodes: Sequence[Node | None]) -> bool:
    return is_aligned and all(node is None or node.is_shared for node in nodes)
