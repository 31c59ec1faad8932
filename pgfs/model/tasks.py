"""The results of `tasks`."""

from datetime import datetime

import msgspec

from pgfs.model.changes import Difference


class Task(msgspec.Struct, frozen=True):
    """One prompt with all its steps, or one step that has no prompt and is in no other step."""

    task: int
    branch: str
    actor: str | None
    agent: str | None
    session: str | None
    prompt: str | None
    command: str | None
    """For a task without a prompt, the command or the tool of its first step."""
    started_at: datetime
    ended_at: datetime | None
    """When its last step ended. None while one runs."""
    steps: list[int]
    fate: str = "standing"
    """standing, reverted, partly reverted, rolled back, partly rolled back or brought back."""
    changes: list[Difference] | None = None
    """What it did to sources. None once gc has thinned its history."""
    generated: int = 0
    """How many generated paths it changed besides."""

    @property
    def title(self) -> str:
        return self.prompt or self.command or ""
