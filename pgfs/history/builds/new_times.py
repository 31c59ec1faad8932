"""The new modification times of one rollback or edit."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from pgfs.history.builds.outputs import ReplacedFile
from pgfs.history.trees.nodes import Node
from pgfs.model import paths
from pgfs.model.clock import NANOSECONDS, as_datetime, file_time
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_CLOCK_LAG_SECONDS = 0.02
"""How far the kernel's coarse clock, which dates files, may lag behind the precise one."""


def mtime_of(attributes: Attributes) -> int:
    """In nanoseconds."""
    return attributes.mtime * NANOSECONDS + attributes.mtime_ns


def with_mtime(attributes: Attributes, nanoseconds: int) -> Attributes:
    seconds, rest = divmod(nanoseconds, NANOSECONDS)
    return replace(attributes, mtime=seconds, mtime_ns=rest)


class NewTimes:
    """Collects which files get which time. states() reads the clock later, just before the commit.

    So a file that gets the present time is newer than anything that a running build wrote in the meantime.
    """

    def __init__(self) -> None:
        self._fresh: dict[int, Attributes] = {}
        self._fixed: dict[int, Attributes] = {}
        self._directories: set[int] = set()
        self._used_seconds: dict[int, int] = {}
        self._due = 0.0

    def set_to_now(self, node: Node) -> None:
        """Gives the node the present time. This overrides set_to()."""
        self._fresh[node.inode] = node.attributes
        if node.is_directory:
            self._directories.add(node.inode)

    def set_to(self, inode: int, attributes: Attributes) -> None:
        self._fixed[inode] = attributes

    def avoid_second_of(self, node: Node, other: Attributes) -> None:
        """Keeps the node's time out of the same second as `other`'s, if both have the same size.

        Otherwise Python would go on using the bytecode of `other`.
        """
        if other.size == node.attributes.size and other.mtime <= time.time() + 1:
            self._used_seconds[node.inode] = max(other.mtime, self._used_seconds.get(node.inode, 0))

    async def outdate_bytecode(
        self, database: Database, workspace: int, changes: Sequence[ReplacedFile], view: View
    ) -> None:
        """Calls avoid_second_of() for each .py file, with its old content and any other that its path had this second.

        `view` is the tree with the new content.
        """
        second, doubtful = file_time()[0], {}
        for path, new, old in changes:
            if path.endswith(b".py") and new.is_file:
                if old:
                    self.avoid_second_of(new, old.attributes)
                if not old or old.attributes.mtime >= second:
                    doubtful[paths.as_text(path)] = new
        if doubtful:
            for path, size in await database.fetch(
                "select distinct path, size from pgfs_data.log_since($1, $2)"
                " where change <> 'deleted' and path ~ '[.]py$' and not version <@ $3::int8multirange",
                workspace, as_datetime(second * 1_000_000), view,
            ):  # fmt: skip
                if node := doubtful.get(path):
                    self.avoid_second_of(node, replace(node.attributes, size=size, mtime=second))

    def states(self) -> dict[int, Attributes]:
        """The new attributes, by inode.

        Files keep their order, a nanosecond apart, so an output that was mistaken for a source still looks out of date.
        """
        second, rest = file_time()
        now = second * NANOSECONDS + rest
        ranks = {old: rank for rank, old in enumerate(sorted({mtime_of(a) for a in self._fresh.values()}), 1)}
        states = dict(self._fixed)
        for inode, attributes in self._fresh.items():
            # A directory can be a target of make, so it is older than the files.
            moment = now + (0 if inode in self._directories else ranks[mtime_of(attributes)])
            if (used := self._used_seconds.get(inode, 0)) >= moment // NANOSECONDS:
                moment = (used + 1) * NANOSECONDS
                self._due = max(self._due, used + 1 + _CLOCK_LAG_SECONDS)
            states[inode] = replace(with_mtime(attributes, moment), ctime=second, ctime_ns=rest)
        return states

    def seconds_ahead(self) -> float:
        """How long to wait after the commit, until no time is in the future."""
        return min(max(self._due - time.time(), 0), 2 + _CLOCK_LAG_SECONDS)

    def wait(self) -> None:
        if seconds := self.seconds_ahead():
            time.sleep(seconds)
