"""Disk space, in bytes: the result of `du`, quotas, and the warning when the disk of PGFS_HOME is nearly full.

A workspace's sizes are as stored: its rows, and its chunks after compression.
"""

from typing import Literal

import msgspec

Level = Literal["ok", "low", "full"]
Part = Literal["database", "wal", "ballast", "spool", "cache", "logs", "other"]


class HomeUsage(msgspec.Struct, frozen=True):
    path: str
    parts: dict[Part, int]
    """The allocated size of each part. Each file counts in exactly one."""
    total: int
    free: int
    """The free space on the disk that holds PGFS_HOME."""
    usable: int
    """How much of the free space new data may still take."""


class DiskWarning(msgspec.Struct, frozen=True):
    level: Level
    """`full` when new data is refused, or is about to be."""
    usable: int
    cause: str
    hint: str
    command: str | None = None
    """The command that frees the most space for the least loss, if one is known."""
    frees: int | None = None


class Advice(msgspec.Struct, frozen=True):
    """The part of a warning that must be worked out from the database: how to free space."""

    database: int = 0
    """The size of the database's files when this advice was worked out."""
    seconds: float = 0
    """How long it took to work out."""
    largest: str | None = None
    """A sentence that says what takes the space."""
    command: str | None = None
    frees: int = 0
    loss: str = ""
    hint: str = "delete other files on that disk"
    """For when there is no command."""


Grouping = Literal["workspace", "branch", "path", "actor", "step"]

_LEAST_ALLOWANCE = 256 << 10


class UsageRow(msgspec.Struct, frozen=True):
    kind: Grouping | Literal["attachments", "no-step", "unknown"]
    name: str | None
    """None for a row of attachments, of work outside steps, or of unknown origin."""
    frees: int
    """What only this row uses."""
    shared: int
    """What it uses together with something else."""
    live: int | None = None
    """Chunks that the branch's tree uses now. For paths, this and the next two add up to `frees` plus `shared`."""
    history: int | None = None
    """Chunks that only the past or other branches read."""
    metadata: int | None = None
    generated: bool = False
    """The path is in `.git`, is ignored by git, or is an editor's temporary file."""


class Usage(msgspec.Struct, frozen=True):
    """`stored` is the sum of the rows' `frees`, `omitted`, `shared`, `elsewhere`, `unused` and `records`.

    It is the whole workspace's total. With `totals=False` and a path, it is that path's, and the last three are 0.
    """

    by: Grouping
    path: str | None
    rows: list[UsageRow]
    """Largest first."""
    stored: int
    omitted_rows: int = 0
    omitted: int = 0
    """The `frees` of the rows beyond the limit."""
    shared: int = 0
    """What the rows share, counted once."""
    elsewhere: int = 0
    """What only files outside the path use."""
    unused: int = 0
    """Chunks that nothing refers to."""
    records: int = 0
    """Savepoints, steps, the hash chain and other rows that belong to no file."""
    home: HomeUsage | None = None
    """All of PGFS_HOME. Only `pgfs du` without a path sets this and `disk`."""
    disk: DiskWarning | None = None


class Quota(msgspec.Struct, frozen=True):
    limit: int | None
    stored: int
    reached: bool

    @classmethod
    def of(cls, limit: int | None, stored: int) -> "Quota":
        return cls(limit, stored, limit is not None and stored >= limit)


def allowance(limit: int, stored: int) -> int:
    """How much one writer may add before it must measure again, since others may be using up the same quota."""
    if stored >= limit:
        return 0
    return max(min(limit - stored, limit // 32), limit // 1000, _LEAST_ALLOWANCE)
