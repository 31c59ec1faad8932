"""The results of the commands that read history: `log`, `blame`, `ls` and `grep`."""

from datetime import datetime

import msgspec


class LogEntry(msgspec.Struct, frozen=True):
    """One operation, or one whole edit."""

    version: str
    at: datetime
    kind: str
    path: str
    """For an edit, the changed file if only one of those asked for changed, or else the directory asked for."""
    old_path: str | None
    size: int | None
    actor: str | None
    process: str | None
    pid: int | None
    step: int | None
    in_effect: bool
    branch: str
    """The branch where it happened. A fork's log continues into its parent's."""
    change: str | None
    """created, modified, moved or deleted. Set only if the operation completes a new version of `path`."""
    savepoints: list[str]
    target: str | None = None
    """The version whose whole tree a rollback, a fork, a rescue, an undo or a redo starts from."""
    source: str | None = None
    """The version that an edit takes from."""
    source_branch: str | None = None
    """The branch of `source` or `target`."""
    source_savepoint: str | None = None
    """The name of a savepoint at `source` or `target`."""
    reverses: str | None = None
    """The version of what an undo or a redo takes back."""
    changes: dict[str, int] | None = None
    """For an edit, how many files had each change."""
    via: str | None = None
    """For an operation that is a part of an edit, the edit's kind."""
    thinned: bool = False
    """gc has removed the tree at this version."""
    databases: list[str] = []
    """The development databases that it changed. A client's commits in a row are one entry, at the database's path."""


class Removal(msgspec.Struct, frozen=True):
    """A deleted file or directory. `pgfs restore REF PATH` brings it back."""

    path: str
    ref: str
    file_kind: str
    size: int | None
    version: str
    at: datetime
    kind: str
    """What removed it: unlink, rmdir, rename, rollback, or the kind of an edit."""
    actor: str | None
    process: str | None
    pid: int | None
    branch: str
    in_effect: bool
    exists: bool
    """Whether something is at the path now."""


class BlameLine(msgspec.Struct, frozen=True):
    line: int
    text: str
    """Without its newline. A byte that is not UTF-8 is escaped as in a path."""
    version: str
    at: datetime
    actor: str | None
    process: str | None
    pid: int | None
    step: int | None
    branch: str
    path: str
    """Where the line was written, which may have been a temporary file."""
    older: bool = False
    """The line already existed at `version`, and gc has thinned the history that would say who wrote it."""
    task: int | None = None


class Entry(msgspec.Struct, frozen=True):
    name: str
    path: str
    kind: str
    mode: int
    size: int
    mtime: datetime | None
    mtime_ns: int
    uid: int
    gid: int
    nlink: int
    target: str | None


class Match(msgspec.Struct, frozen=True):
    version: str
    """A ref at which the path holds this content."""
    at: datetime
    branch: str
    path: str
    line: int | None
    """Counted from 1. For a binary file, this and `text` are None."""
    text: str | None
    binary: bool
