"""Open files."""

import os

from pgfs.model.operations import Caller


class Handle:
    __slots__ = ("caller", "created", "flags", "inode", "kernel_size_is_stale", "stand_in", "written")

    def __init__(self, inode: int, flags: int, caller: Caller) -> None:
        self.inode = inode
        self.flags = flags
        self.caller = caller
        """A write carries no pid, so it counts as the opener's."""
        self.created = False
        self.written = False
        self.kernel_size_is_stale = False
        """After a rollback the kernel may still append at the old end of the file."""
        self.stand_in: int | None = None
        """The unlinked inode that takes its writes while the kernel is told of a rollback."""

    @property
    def can_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def can_dirty_pages(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_RDWR
