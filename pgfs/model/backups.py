"""What backups and drills report."""

from datetime import datetime

import msgspec

from pgfs.model.reports import Check


class Backup(msgspec.Struct, frozen=True):
    id: str
    since: str | None
    """For an increment, the id of the backup that it follows."""
    workspace: str
    taken_at: datetime
    path: str | None
    bytes: int
    rows: dict[str, int]
    """By table."""
    encrypted: bool


class RestoredBackup(msgspec.Struct, frozen=True):
    workspace: str
    backups: list[Backup]
    check: Check


class Drill(msgspec.Struct, frozen=True, kw_only=True):
    """What it did not get far enough to learn is None."""

    id: int | None = None
    """None for a backup of a workspace that is not on the server, since nothing is recorded then."""
    at: datetime
    seconds: float = 0
    actor: str | None
    branch: str
    passed: bool = False
    problem: str | None = None
    ref: str | None = None
    version: str | None = None
    backup: str | None = None
    """The id of the last of those that it restored."""
    entries: int | None = None
    bytes: int | None = None
    hash: str | None = None
    """Of what the mount gave."""
    command: str | None = None
    exit_status: int | None = None
