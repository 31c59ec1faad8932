"""The disk that holds PGFS_HOME: what pgfs takes of it, and the warning when it is nearly full. Sizes are in bytes."""

from typing import Literal

import msgspec

Level = Literal["ok", "low", "full"]
Part = Literal["database", "wal", "ballast", "spool", "cache", "logs", "other"]


class HomeUsage(msgspec.Struct, frozen=True):
    path: str
    parts: dict[Part, int]
    """Allocated blocks. Each file counts in one."""
    total: int
    free: int
    """On its disk."""
    usable: int
    """What new data may still take of that."""


class DiskWarning(msgspec.Struct, frozen=True):
    level: Level
    """`full` when new data is refused, or is about to be."""
    usable: int
    cause: str
    hint: str
    command: str | None = None
    """The one that frees most for the least loss, if there is one and it is known."""
    frees: int | None = None


class Advice(msgspec.Struct, frozen=True):
    """What a warning needs from the database."""

    database: int = 0
    """The size of its files when this was worked out."""
    seconds: float = 0
    """How long that took."""
    largest: str | None = None
    """A sentence on what takes the room."""
    command: str | None = None
    frees: int = 0
    loss: str = ""
    hint: str = "delete other files on that disk"
    """For when there is no command."""
