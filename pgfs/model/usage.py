"""What a workspace stores, and how much it may. All sizes are stored bytes: rows, and chunks as compressed."""

from typing import Literal

import msgspec

from pgfs.model.disk import DiskWarning, HomeUsage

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


class Usage(msgspec.Struct, frozen=True):
    """`stored` is the sum of the rows' `frees`, `omitted`, `shared`, `elsewhere`, `unused` and `records`."""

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
