"""The results of `backup` and `drill`."""

from datetime import datetime

import msgspec

from pgfs.errors import DamageError
from pgfs.model.checks import Check
from pgfs.util.text import count, listed

_NAMED = 50


class DamagedFile(msgspec.Struct, frozen=True):
    """A file whose content is incomplete in a backup, because one of its chunks was missing or damaged."""

    path: str
    present: bool
    """True if a branch has that content now. Otherwise only an earlier version has it."""
    savepoint: str | None = None
    """Set if this is an attachment of that savepoint. `path` is then the attachment's name."""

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
    """For an increment, this includes the damaged files of earlier backups that it could not repair."""


class RestoredBackup(msgspec.Struct, frozen=True):
    workspace: str
    backups: list[Backup]
    check: Check
    damaged: list[DamagedFile] = []
    dry_run: bool = False
    """Always False, since a dry run returns a RestorePlan."""


class IncompleteBackupError(DamageError):
    """The backup was written, verified or restored, but lacks some content. `result` is the usual result."""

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
    """The result of one drill. A field is None if the drill failed before it learnt that value."""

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
    """The id of the last backup that was restored."""
    entries: int | None = None
    bytes: int | None = None
    hash: str | None = None
    """The hash of the tree, as read through the mount."""
    command: str | None = None
    exit_status: int | None = None
