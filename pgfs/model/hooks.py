"""The results of `hooks install`, `uninstall` and `status`."""

from typing import Literal

import msgspec

State = Literal["installed", "absent", "gone", "stale", "unknown"]


class Hooks(msgspec.Struct, frozen=True):
    agent: str
    mount: str | None
    """The project's root; None for the user's own settings."""
    file: str
    state: State
    """`gone`: they were installed, and something else removed them. `stale`: they are there, but would not work."""
    worktrees: bool = False
    cause: str | None = None
    hint: str | None = None


class FileChange(msgspec.Struct, frozen=True):
    path: str
    change: Literal["added", "modified", "deleted"]


class HooksChange(msgspec.Struct, frozen=True):
    agent: str
    file: str
    changes: list[FileChange]
    dry_run: bool
    notes: list[str]
    """What is left for the user to do or to know."""
