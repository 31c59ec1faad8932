"""The result of `purge`."""

from typing import Literal

import msgspec

PURGED_PATH = "/(purged)"
"""What the log has in place of a purged file's path."""

RemnantKind = Literal[
    "git-object", "git-pack", "copy", "name", "open", "damaged", "journal", "database", "wal", "backups", "machines",
    "objects", "development-database",
]  # fmt: skip


class Remnant(msgspec.Struct, frozen=True):
    """A place where a copy of the purged data may remain."""

    kind: RemnantKind
    detail: str
    hint: str
    path: str | None = None


class Purge(msgspec.Struct):
    """What purge changed, or in a dry run would."""

    dry_run: bool
    paths: list[str] = []
    """Each path that an affected file was logged under or has now, without the secret."""
    rows: int = 0
    """The rows of history that were changed."""
    journal_entries: int = 0
    """Steps, decisions, effects, policies, savepoints, branches and drills."""
    attachments: int = 0
    chunks: int = 0
    remnants: list[Remnant] = []
    complete: bool = True
    """False if object storage has or may have a copy. The database is purged either way."""
