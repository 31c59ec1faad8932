"""What a swap needs to know: how the two trees differ, and what becomes of open files and watched directories."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from pgfs.model.events import Succession
from pgfs.model.versions import View, segment_of, tip_of
from pgfs.store.trees import InodeChange
from pgfs.vfs.inode_table import Place


class TreeDifference(NamedTuple):
    old: View
    new: View
    changes: Sequence[InodeChange]
    among: list[int] | None
    """If given, `changes` covers only these inodes."""

    @property
    def is_rollback(self) -> bool:
        return segment_of(tip_of(self.new)) != segment_of(tip_of(self.old))


class Detached(NamedTuple):
    """Those who have the file open keep its old content, as if it had been unlinked. Its names lead to the new."""

    inode: int
    """An unused number, for the old content."""
    places: list[Place]
    """The file's names before the swap."""
    database: bytes | None
    """The path of the one that it belongs to. Then nothing more may be written through the old handles."""


class Handover(msgspec.Struct):
    """What becomes of open files, by inode. Any other shows the new content to those who have it open."""

    rewritten: set[int] | None = None
    """Those that stay, with other content. None if that is not known."""
    detached: dict[int, Detached] = {}
    kept: dict[int, bytes] = {}
    """Shared memory, with what it holds. The kernel is not told, and the caller writes that back."""
    logs: set[int] = set()
    successors: dict[int, int] = {}
    """From a log that has no name afterwards, to the file at its path."""
    directories: list[Succession] = []
    successor_places: list[Place] = []
    """The names of those files and directories. Each leads to another node now, even if the swap leaves it alone."""
