"""What backups and drills report."""

from datetime import datetime

import msgspec

from pgfs.errors import DamageError
from pgfs.model.reports import Check
from pgfs.model.text import count, listed

_NAMED = 50


class DamagedFile(msgspec.Struct, frozen=True):
    """One that lacks content in a backup, since a chunk of it was missing or damaged."""

    path: str
    present: bool
    """A branch has that content now. Otherwise only an earlier version has."""
    savepoint: str | None = None
    """For an attachment, whose name is `path`."""

    def __str__(self) -> str:
        if self.savepoint:
            return f'attachment "{self.path}" of savepoint {self.savepoint}'
        return self.path if self.present else f"an earlier version of {self.path}"


def lacking(files: list[DamagedFile]) -> str:
    return (
        f"lacks content of {count(len(files), 'file')}, whose chunks were missing or damaged: {listed(files, _NAMED)}"
    )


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
    damaged: list[DamagedFile] = []
    """For an increment, with those of the backups before it that it could not make up for."""


class RestoredBackup(msgspec.Struct, frozen=True):
    workspace: str
    backups: list[Backup]
    check: Check
    damaged: list[DamagedFile] = []
    dry_run: bool = False
    """A dry run gives a RestorePlan."""


class IncompleteBackupError(DamageError):
    """The backup was written, verified or restored, but lacks some files' content. `result` is the usual one."""

    def __init__(self, cause: str, hint: str, result: Backup | list[Backup] | RestoredBackup) -> None:
        super().__init__(cause, hint)
        self.result = result


class RestorePlan(msgspec.Struct, frozen=True):
    workspace: str
    backups: list[Backup]
    bytes: int
    """About what the database would grow by."""
    dry_run: bool = True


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
