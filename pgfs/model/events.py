"""What a file watcher is told of a change that no program made."""

from typing import Literal, NamedTuple

from pgfs.model.operations import Attributes

Call = Literal["create", "delete", "move", "modify", "write", "attributes"]
"""A write is a modification, followed by a close."""


class Succession(NamedTuple):
    """A watched directory is removed, and another takes its path. That one gets its node, and so its watches."""

    removed: int
    successor: int
    removed_held: dict[bytes, int]
    successor_held: dict[bytes, int]
    """Before the swap, wherever it was then."""
    successor_holds: dict[bytes, tuple[int, Attributes]]


class WatcherEvent(NamedTuple):
    call: Call
    places: tuple[tuple[int, bytes], ...]
    """(directory, name), and for a move a second. Without any, it is for those who watch the inode itself."""
    inode: int
    """What is at the last place afterwards; 0 for nothing."""
    is_directory: bool = False
    in_removed_directory: bool = False

    @property
    def changes_name(self) -> bool:
        return self.call in ("create", "delete", "move")

    @property
    def is_subject_needed(self) -> bool:
        """It is about an inode that no path leads to."""
        return not self.places or self.in_removed_directory
