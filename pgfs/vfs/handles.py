"""Open files."""

import mmap
import os

from pgfs.model.operations import Caller
from pgfs.model.versions import segment_of


class PagesSeen:
    """How far into a file the kernel has read or written since the last rollback, which dropped its pages.

    That tells a writeback from an append, as a request does not: the one lies before that point, the other cannot.
    """

    def __init__(self) -> None:
        self._segment = self._end = 0

    def extend(self, head: int, end: int) -> None:
        if segment_of(head) != self._segment:
            self._segment, self._end = segment_of(head), 0
        self._end = max(self._end, end)

    def include(self, head: int, offset: int) -> bool:
        return segment_of(head) == self._segment and offset < self._end and offset % mmap.PAGESIZE == 0


class Handle:
    __slots__ = ("caller", "created", "flags", "inode", "kernel_size_is_stale", "pages_seen", "stand_in", "written")

    def __init__(self, inode: int, flags: int, caller: Caller) -> None:
        self.inode = inode
        self.flags = flags
        self.caller = caller
        """A write carries no pid, so it counts as the opener's."""
        self.created = False
        self.written = False
        self.kernel_size_is_stale = False
        """After a rollback the kernel may still append at the old end of the file."""
        self.pages_seen: PagesSeen | None = None
        """Only if it can both append and be mapped."""
        self.stand_in: int | None = None
        """The unlinked inode that takes its writes while the kernel is told of a rollback."""

    @property
    def can_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def can_dirty_pages(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_RDWR
