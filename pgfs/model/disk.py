"""The disk that holds PGFS_HOME: what pgfs takes of it, and the warning when it is nearly full. Sizes are in bytes."""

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
