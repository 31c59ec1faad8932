"""Operations: the records of the log, which a mount hands to the database.

They are also the spool's records, so the order of their fields is a stored format. See docs/internals/storage.md.
"""

import stat
from collections.abc import Iterable
from typing import Literal

import msgspec

from pgfs.model.clock import file_time

ROOT = 1

Kind = Literal[
    "init", "fork", "rollback", "rescue", "merge", "restore", "import", "revert", "replay", "undo", "redo", "edit",
    "create", "mkdir", "mknod", "symlink", "link", "unlink", "rmdir", "rename", "exchange",
    "write", "truncate", "close", "flush", "chmod", "chown", "utimes", "setxattr", "removexattr", "purged",
]  # fmt: skip
Change = Literal["created", "modified", "moved", "deleted"]


class Attributes(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One state of an inode, in the order of pgfs_data.attributes."""

    mode: int
    uid: int
    gid: int
    nlink: int
    size: int
    allocated: int
    generation: int
    rdev: int
    atime: int
    atime_ns: int
    mtime: int
    mtime_ns: int
    ctime: int
    ctime_ns: int
    target: bytes | None = None
    xattrs: list[bytes] | None = None
    """Names and values in turn."""

    @classmethod
    def new(cls, mode: int, uid: int, gid: int, rdev: int = 0, target: bytes | None = None) -> "Attributes":
        nlink, size = (2, 4096) if stat.S_ISDIR(mode) else (1, len(target or b""))
        return cls(mode, uid, gid, nlink, size, 0, 0, rdev, *file_time() * 3, target)

    def xattrs_by_name(self) -> dict[bytes, bytes]:
        return dict(zip(self.xattrs[::2], self.xattrs[1::2], strict=True)) if self.xattrs else {}


def flat_xattrs(pairs: Iterable[tuple[bytes, bytes]]) -> list[bytes] | None:
    """Flattens (name, value) pairs to the form of Attributes.xattrs."""
    return [part for pair in pairs for part in pair] or None


class Caller(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Who asked for an operation. What cannot be known is None."""

    actor: str | None = None
    process: str | None = None
    pid: int | None = None
    step: int | None = None
    is_agent: bool = False
    """The process descends from an agent's session, or its actor is not its user's name."""


class Operation(msgspec.Struct, array_like=True, gc=False):
    """One entry of the log, with all of its effects, so that storing it needs no knowledge of POSIX."""

    kind: Kind
    caller: Caller
    inode: int
    path: bytes
    attributes: Attributes
    """The attributes of `inode` after the operation."""
    states: tuple[tuple[int, Attributes], ...] = ()
    """Every inode that changes, with its new state."""
    entries: tuple[tuple[int, bytes, int | None], ...] = ()
    """The changed directory entries: (directory, name, the new inode or None if it was removed)."""
    change: Change | None = None
    old_path: bytes | None = None
    replaced: int | None = None
    old_size: int = 0
    """For a write or a truncation."""
    offset: int = 0
    data: bytes = b""
    version: int = 0
    at: int = 0
    span: int | None = None
    """For the first operation of an edit, how many follow it."""
    source: int | None = None
    """The version that an edit takes from."""
    origin: int | None = None
    """The inode in that version that this one was made from."""
    detail: str | None = None
    """An edits.Detail, as JSON."""
