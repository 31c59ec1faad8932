"""The events that file watchers, such as inotify's, are sent when a rollback or an edit changes the tree."""

from typing import Literal, NamedTuple

from pgfs.model.operations import Attributes

Call = Literal["create", "delete", "move", "modify", "write", "attributes"]
"""A write is a modification, followed by a close."""


class DirectoryReplacement(NamedTuple):
    """A watched directory is replaced by another at the same path, which inherits its kernel node and so its
    watches.
    """

    removed: int
    successor: int
    removed_held: dict[bytes, int]
    successor_held: dict[bytes, int]
    """Before the swap, wherever it was then."""
    successor_holds: dict[bytes, tuple[int, Attributes]]


class WatcherEvent(NamedTuple):
    call: Call
    places: tuple[tuple[int, bytes], ...]
    """(directory, name), and for a move a second pair. Empty for an event to the watchers of the inode itself."""
    inode: int
    """The inode at the last place after the event, or 0 if there is none."""
    is_directory: bool = False
    in_removed_directory: bool = False

    @property
    def changes_name(self) -> bool:
        return self.call in ("create", "delete", "move")

    @property
    def is_subject_needed(self) -> bool:
        """Whether the event is about an inode that no path leads to."""
        return not self.places or self.in_removed_directory
