"""How long history is kept, and what gc reports. Durations are in seconds."""

from datetime import datetime

import msgspec

from pgfs.model.databases import DATA
from pgfs.model.limits import DATABASES

DAY = 86400
SHORTEST_DELETED, LONGEST_DELETED = 7 * DAY, 90 * DAY

WINDOWS = ("moments", "hourly", "daily", "deleted", "low", "medium", "high", "databases")
"""The fields that `gc --keep` overrides."""

DATABASE_FILES = f"{DATABASES}/*/{DATA}/"
OBJECT_FILES = "*.o"
"""The rule with this glob applies only to what a compiler wrote."""
_REBUILT = (
    OBJECT_FILES, "__pycache__/", ".pytest_cache/", ".mypy_cache/", "**/node_modules/.cache/", ".next/", "target/debug/"
)  # fmt: skip


class Retention(msgspec.Struct, frozen=True):
    """How long each kind of history is kept."""

    moments: float = 7 * DAY
    """How long every single version is kept."""
    hourly: float = 30 * DAY
    daily: float = 180 * DAY
    deleted: float = 14 * DAY
    """A deleted file, branch or workspace."""
    low: float = 14 * DAY
    """This, `medium` and `high` are for automatic savepoints of that risk."""
    medium: float = 30 * DAY
    high: float = 90 * DAY
    journal: float = 90 * DAY
    every: float = DAY
    """How often a mount runs gc; 0 for never."""
    paths: dict[str, float] = msgspec.field(default_factory=lambda: dict.fromkeys(_REBUILT, 3 * DAY))
    """For each glob, how long the content of its files' earlier versions is kept."""
    databases: float = 3 * DAY
    """The same for the data and the write-ahead log of development databases."""


class InUse(msgspec.Struct, frozen=True):
    """The versions and inodes that mounts are using, which gc must keep."""

    versions: list[int] = []
    inodes: list[int] = []
    """The open inodes, which may have no name any more."""
    members: list[str] = []
    """The mounts whose use is covered here."""


class Collection(msgspec.Struct):
    """What gc removed, or in a dry run would."""

    dry_run: bool
    versions: int = 0
    """The number of versions whose trees can no longer be read."""
    thinned_until: datetime | None = None
    savepoints: list[str] = []
    branches: list[str] = []
    """The deleted branches that can no longer be brought back. Likewise for `workspaces`."""
    workspaces: list[str] = []
    files: int = 0
    """The number of files that lost old content because of a rule for their path."""
    steps: int = 0
    rows: int = 0
    chunks: int = 0
    bytes: int = 0
    """The stored size of those chunks."""
    objects: int = 0
    """The objects deleted from object storage. A dry run does not count this or the next two."""
    object_bytes: int = 0
    moved: int = 0
    """The bytes that went from PostgreSQL to object storage."""
    notes: list[str] = []
    returned: int = 0
    """What the private server's files shrank by."""


class Deleted(msgspec.Struct, frozen=True):
    """A branch or a workspace that can still be brought back."""

    kind: str
    name: str
    deleted_at: datetime
    expires_at: datetime
    full_name: str
    """NAME@deleted-N, which identifies it even when its name has been reused."""
