"""Finds the sources at and below the paths where a rollback or an edit puts a different file or directory."""

from collections.abc import Sequence

from pgfs.history.builds.outputs import BuildOutputs, ReplacedFile
from pgfs.history.trees.nodes import Node
from pgfs.model.versions import View
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

MOST_RETURNING = 1000
"""If more sources than this return to empty paths, they keep their times. Each would cost a row and a walk."""


class MovedSources:
    """Collects `sources`. It lists the arriving directories in the tree `new`, and those that they replace in `old`."""

    def __init__(self, database: Database, workspace: int, old: View, new: View, outputs: BuildOutputs) -> None:
        self._database, self._workspace, self._old, self._new = database, workspace, old, new
        self._trees, self._outputs = Trees(database, workspace), outputs
        self.sources: list[ReplacedFile] = []
        self.output_directories: list[bytes] = []
        """Directories of outputs, which were not entered."""
        self.skipped: list[bytes] = []
        """Paths that were not searched, because more than MOST_RETURNING sources return there."""

    async def add(self, tops: Sequence[ReplacedFile], is_bounded: bool = True) -> None:
        """Searches at and below these paths. A source that replaces something is found even beyond MOST_RETURNING."""
        returning: list[ReplacedFile] = []
        waiting = await self._sources(tops)
        while waiting:
            returning += [change for change in waiting if not change.old]
            replacing = [change for change in waiting if change.old]
            self.sources += replacing
            waiting = await self._sources(await self._children(replacing))
        found, level = list(returning), returning
        while level:
            if is_bounded and await self._exceeds(level, MOST_RETURNING - len(found)):
                self.skipped += [change.path for change in returning]
                self.sources += [change for change in returning if change.new.is_directory][:MOST_RETURNING]
                return
            found += (level := await self._sources(await self._children(level)))
        self.sources += found

    async def _sources(self, changes: Sequence[ReplacedFile]) -> list[ReplacedFile]:
        sources = await self._outputs.sources(changes)
        entered = {change.path for change in sources}
        self.output_directories += [
            change.path for change in changes if change.new.is_directory and change.path not in entered
        ]
        return sources

    async def _exceeds(self, level: list[ReplacedFile], room: int) -> bool:
        """Whether these directories hold more than `room` entries. Counting is much cheaper than listing."""
        directories = [change.new for change in level if change.new.is_directory]
        if sum(node.attributes.nlink - 2 for node in directories) > room:
            return True
        return bool(directories) and room < await self._database.value(
            "select count(*) from (select from unnest($2::bigint[]) d, pgfs_data.entries_at($1, d, $3) limit $4) few",
            self._workspace, [node.inode for node in directories], self._new, room + 1,
        )  # fmt: skip

    async def _children(self, changes: list[ReplacedFile]) -> list[ReplacedFile]:
        """Leaves out a name that leads to the same inode as before."""
        directories = [change for change in changes if change.new.is_directory]
        news = await self._trees.listings(self._new, [change.new.inode for change in directories])
        olds = await self._trees.listings(self._old, [c.old.inode for c in directories if c.old and c.old.is_directory])
        found = []
        for path, new, old in directories:
            before = {name: Node(inode, a, self._old) for name, inode, a in olds.get(old.inode if old else 0, ())}
            found += [
                ReplacedFile(path + b"/" + name, Node(inode, a, self._new), before.get(name))
                for name, inode, a in news[new.inode]
                if name not in before or before[name].inode != inode
            ]
        return found
