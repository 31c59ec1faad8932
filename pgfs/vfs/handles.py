"""The state of one open file. Its fields are a row of the recovery log, so add new ones last, with a default."""

import os

import msgspec

from pgfs.model.databases import SERVER_ACTOR
from pgfs.model.operations import Caller

FOR_EXEC = 0x20  # __FMODE_EXEC


class Handle(msgspec.Struct, gc=False, eq=False, array_like=True, omit_defaults=True):
    number: int
    inode: int
    flags: int
    caller: Caller
    """A write carries no pid, so it counts as the opener's."""
    thread: int
    created: bool = False
    written: bool = False
    has_appended: bool = False
    kernel_size_is_stale: bool = False
    """After a swap the kernel may still append at the old end of the file."""
    appending_until: float = 0.0
    """The kernel may have split the last append in two. The lease is kept until this time, for the second part."""
    stand_in: int | None = None
    """The unlinked inode that takes its writes while the kernel is told of a rollback."""
    is_cut_off: bool = False
    """Earlier changes of its file went to a rescue branch, or its database was swapped. It must not write on."""

    @property
    def is_executing(self) -> bool:
        return bool(self.flags & FOR_EXEC)

    @property
    def can_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def can_dirty_pages(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_RDWR

    @property
    def may_be_mapped(self) -> bool:
        """Whether writes may come from mapped pages. A development database's server maps no data."""
        return self.can_dirty_pages and self.caller.actor != SERVER_ACTOR
