"""What a swap needs to know: how the two trees differ, and what becomes of open files and watched directories."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from pgfs.model.versions import View, segment_of, tip_of
from pgfs.model.watcher_events import DirectoryReplacement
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
    """Programs that have this file open keep its old content, as after an unlink. Its names lead to the new content."""

    inode: int
    """An unused number, for the old content."""
    places: list[Place]
    """The file's names before the swap."""
    database: bytes | None
    """The path of the database that the file is part of, if any. Writes through the old handles then fail."""


class Handover(msgspec.Struct):
    """What becomes of open files, by inode. A file that is not listed shows its new content through old handles."""

    rewritten: set[int] | None = None
    """The open files that keep their inode and get other content. None if that is not known."""
    detached: dict[int, Detached] = {}
    kept: dict[int, bytes] = {}
    """Files that serve as shared memory, with their bytes. The kernel keeps its pages; the caller writes them back."""
    logs: set[int] = set()
    successors: dict[int, int] = {}
    """For each open log that has no name after the swap, the file at its path, which gets its further writes."""
    directories: list[DirectoryReplacement] = []
    successor_places: list[Place] = []
    """The names of those files and directories. Each leads to another node now, even if the swap leaves it alone."""
