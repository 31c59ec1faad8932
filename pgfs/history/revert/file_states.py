"""Loads a file as it was between two turns."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pgfs.history.revert import databases
from pgfs.history.revert.file_lineage import FileLineage, Link, Run
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model.versions import View, tip_of, view_within
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

Moment = tuple[FileLineage, int]
"""Just before the turn with this index, or now if there is none."""


class FileState(NamedTuple):
    links: frozenset[Link]
    node: Node | None
    """None if it is gone."""


class FileStates:
    def __init__(self, database: Database, workspace: int, start: View, now: View) -> None:
        self._database, self._workspace, self._start, self._now = database, workspace, start, now
        self._trees = Trees(database, workspace)
        self._nodes: dict[tuple[int, int], Node] = {}

    async def load(self, moments: Iterable[Moment]) -> None:
        await self._load((moment[0], key) for moment in moments if (key := self._key(*moment)))

    def at(self, lineage: FileLineage, index: int) -> FileState:
        key = self._key(lineage, index)
        return FileState(
            lineage.runs[index].links if index < len(lineage.runs) else lineage.links, key and self._nodes[key]
        )

    def now(self, lineage: FileLineage) -> FileState:
        return self.at(lineage, len(lineage.runs))

    async def changes(
        self, lineages: list[FileLineage], contents: Contents
    ) -> list[tuple[FileLineage, Run, FileState, FileState]]:
        """The turns that left other names or other content than they found, with the states before and after."""
        runs = [(lineage, index) for lineage in lineages for index in range(len(lineage.runs))]
        await self.load((lineage, index + step) for lineage, index in runs for step in (0, 1))
        found = [
            (lineage, lineage.runs[index], self.at(lineage, index), self.at(lineage, index + 1))
            for lineage, index in runs
        ]
        same = await contents.same((a.node, b.node) for _, _, a, b in found if a.node and b.node)
        return [
            (lineage, run, a, b)
            for lineage, run, a, b in found
            if a.links != b.links or (a.node and (a.node, b.node) not in same)
        ]

    async def latest(self, lineages: list[FileLineage]) -> list[Node]:
        """Also of those that are gone."""
        keys = [self._key(lineage, len(lineage.runs)) or (lineage.inode, lineage.ended - 1) for lineage in lineages]
        await self._load(zip(lineages, keys, strict=True))
        return [self._nodes[key] for key in keys]

    async def as_last_written(self, node: Node, later_sides: dict[bytes, int]) -> Node:
        """The same inodes as they are now, though they may have no name."""
        sides = {suffix: each.inode for suffix, each in (node.side_files or {}).items()} | later_sides
        found = await self._trees.attributes(self._now, [node.inode, *sides.values()])
        renewed = {suffix: Node(inode, found[inode], self._now) for suffix, inode in sides.items()}
        return Node(node.inode, found[node.inode], self._now, side_files=None if node.side_files is None else renewed)

    def _key(self, lineage: FileLineage, index: int) -> tuple[int, int] | None:
        is_root = lineage.last_link is None
        if index == len(lineage.runs):
            return (lineage.inode, tip_of(self._now)) if lineage.links or is_root else None
        run = lineage.runs[index]
        # All first turns find the same tree, which spares a query for each.
        return (run.inode, run.version - 1 if index else tip_of(self._start)) if run.links or is_root else None

    async def _load(self, keys: Iterable[tuple[FileLineage, tuple[int, int]]]) -> None:
        wanted: defaultdict[int, dict[int, FileLineage]] = defaultdict(dict)
        for lineage, (inode, version) in keys:
            if (inode, version) not in self._nodes:
                wanted[version][inode] = lineage
        for version, inodes in wanted.items():
            view = view_within(self._now, version)
            assert view
            for inode, attributes in (await self._trees.attributes(view, list(inodes))).items():
                node = self._nodes[inode, version] = Node(inode, attributes, view)
                if inodes[inode].is_database and node.is_file:
                    node.side_files = await databases.side_files(self._database, self._workspace, view, inode)
