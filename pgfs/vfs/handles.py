"""Open files."""

import os

from pgfs.model.operations import Caller

_FOR_EXEC = 0x20  # __FMODE_EXEC


class Handle:
    __slots__ = (
        "appending_until", "caller", "created", "flags", "has_appended", "inode", "is_cut_off", "kernel_size_is_stale",
        "stand_in", "thread", "written",
    )  # fmt: skip

    def __init__(self, inode: int, flags: int, caller: Caller, thread: int) -> None:
        self.inode = inode
        self.flags = flags
        self.caller = caller
        """A write carries no pid, so it counts as the opener's."""
        self.thread = thread
        self.created = False
        self.written = False
        self.has_appended = False
        self.kernel_size_is_stale = False
        """After a swap the kernel may still append at the old end of the file."""
        self.appending_until = 0.0
        """The kernel may have cut its last append in two, and the rest is awaited for so long."""
        self.stand_in: int | None = None
        """The unlinked inode that takes its writes while the kernel is told of a rollback."""
        self.is_cut_off = False
        """Earlier changes of its file went to a rescue branch, or its database was swapped. It must not write on."""

    @property
    def is_executing(self) -> bool:
        return bool(self.flags & _FOR_EXEC)

    @property
    def can_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def can_dirty_pages(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_RDWR
