"""Loads a file as it was before or after one of its runs."""

from collections.abc import Iterable
from typing import NamedTuple

from pgfs.history.revert import databases
from pgfs.history.revert.file_lineage import ChangeRun, FileLineage, Link
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model.versions import View, tip_of, view_within
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

Moment = tuple[FileLineage, int]
"""A file just before the run with this index. The index after the last run means the present."""


class FileState(NamedTuple):
    links: frozenset[Link]
    node: Node | None
    """None if the file does not exist."""


class FileStates:
    """A cache of file states. Call load() for a moment before asking at() or now() for it."""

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
    ) -> list[tuple[FileLineage, ChangeRun, FileState, FileState]]:
        """The runs that changed a file's names or content, each with the states before and after it."""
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
        """Each file as it is now or, if it is deleted, as it was just before that."""
        keys = [self._key(lineage, len(lineage.runs)) or (lineage.inode, lineage.ended - 1) for lineage in lineages]
        await self._load(zip(lineages, keys, strict=True))
        return [self._nodes[key] for key in keys]

    async def as_last_written(self, node: Node, later_sides: dict[bytes, int]) -> Node:
        """The node's inodes as they are now, even if they have been unlinked."""
        sides = {suffix: each.inode for suffix, each in (node.side_files or {}).items()} | later_sides
        found = await self._trees.attributes(self._now, [node.inode, *sides.values()])
        renewed = {suffix: Node(inode, found[inode], self._now) for suffix, inode in sides.items()}
        return Node(node.inode, found[node.inode], self._now, side_files=None if node.side_files is None else renewed)

    def _key(self, lineage: FileLineage, index: int) -> tuple[int, int] | None:
        """The inode and the version at which to read it. None if the file does not exist at that moment."""
        is_root = lineage.last_link is None
        if index == len(lineage.runs):
            return (lineage.inode, tip_of(self._now)) if lineage.links or is_root else None
        run = lineage.runs[index]
        # Before its first run, every file is as in the starting tree.
        return (run.inode, run.version - 1 if index else tip_of(self._start)) if run.links or is_root else None

    async def _load(self, keys: Iterable[tuple[FileLineage, tuple[int, int]]]) -> None:
        wanted = {key: lineage for lineage, key in keys if key not in self._nodes}
        for (inode, version), attributes in (await self._trees.states(self._now, wanted)).items():
            view = view_within(self._now, version)
            assert view
            node = self._nodes[inode, version] = Node(inode, attributes, view)
            if wanted[inode, version].is_database and node.is_file:
                node.side_files = await databases.side_files(self._database, self._workspace, view, inode)
