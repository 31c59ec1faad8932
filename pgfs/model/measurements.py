"""The counters that a mount keeps for `pgfs metrics`, and the result of `pgfs health`."""

from bisect import bisect_left
from typing import Literal

import msgspec

from pgfs.model.disk_usage import DiskWarning
from pgfs.model.mounts import Backlog

REQUEST_BOUNDS = (0.00001, 0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
LAG_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.35, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Histogram(msgspec.Struct):
    bounds: tuple[float, ...]
    """In seconds."""
    counts: list[int]
    """For each bound, the number of times above the previous bound and up to this one. The last counts the rest."""
    seconds: float = 0.0

    @classmethod
    def up_to(cls, bounds: tuple[float, ...]) -> "Histogram":
        return cls(bounds, [0] * (len(bounds) + 1))

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.seconds += seconds


class CacheCounts(msgspec.Struct):
    hits: int = 0
    misses: int = 0


class DiskCacheCounts(CacheCounts):
    """Hits and misses are of chunks."""

    hit_bytes: int = 0
    fetched_bytes: int = 0
    failures: int = 0
    """Entries that were damaged, or could not be read or written."""


class Share(msgspec.Struct):
    """How a mount stands among the writers of its branch."""

    holds_lease: bool
    holder: str | None
    """Whoever had the lease when the mount last looked."""
    waiting_seconds: float
    """How long requests have been waiting for the lease."""
    stale_seconds: float
    """How long ago the mount last knew that it had caught up with all other writers."""
    rejoining: bool
    rescues: int


class Measurements(msgspec.Struct):
    backlog: Backlog
    """Waiting for the lease never counts as its `problem`."""
    share: Share | None
    """None for a mount of the past."""
    commit_lag: Histogram
    """The time from acknowledging each operation until the daemon learnt of its commit."""
    committed_bytes: int
    requests: dict[str, Histogram]
    errors: dict[str, int]
    """By the name of the errno."""
    memory_cache: CacheCounts
    """Hits and misses are of requests."""
    disk_cache: DiskCacheCounts | None
    resident_bytes: int
    """Of the daemon and its children."""


State = Literal[
    "ok", "unmounted", "dead", "stuck", "unreachable", "failing", "rejoining", "stalled", "waiting", "behind",
    "full",
]  # fmt: skip


class MountHealth(msgspec.Struct, frozen=True):
    path: str
    workspace: str | None
    branch: str | None
    state: State
    cause: str | None = None
    hint: str | None = None
    rescue_branch: str | None = None
    """The branch that got its queued writes when it was last cut off. The mount may be ok again now."""


class Health(msgspec.Struct, frozen=True):
    ok: bool
    """There is a mount, and each one is ok."""
    mounts: list[MountHealth]
    disk: DiskWarning | None = None
    """Only while the disk of PGFS_HOME is nearly full."""
