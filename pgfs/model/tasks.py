"""The results of `tasks`."""

from datetime import datetime

import msgspec

from pgfs.model.changes import Difference, RepositoryChange
from pgfs.model.database_changes import DatabaseDiff

_NAMED_PATHS = 3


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
    """What it did to sources, and to ignored files such as .env. None once gc has thinned its history."""
    generated: int = 0
    """How many generated paths it changed besides, outside `.git`."""
    folded: list[str] = []
    """Those paths in a line for each directory, after a line for each git repository."""
    repositories: list[RepositoryChange] = []
    resume: str | None = None
    """The agent's command that reopens the task's conversation."""
    databases: list[DatabaseDiff] = []
    """How development databases changed from its start to its end, if it wrote to them or they are attached."""

    @property
    def title(self) -> str:
        return self.prompt or self.command or ""

    @property
    def summary(self) -> str:
        """Its changes in one line, as in "M app.js, A util.js, 1,030 generated"."""
        if self.changes is None:
            return "thinned"
        files = [each for each in self.changes if each.kind != "directory"] or self.changes
        named = [f"{each.change[0].upper()} {each.path[1:]}" for each in files[:_NAMED_PATHS]]
        named += [f"{len(files) - _NAMED_PATHS:,} more"] * (len(files) > _NAMED_PATHS)
        named += [f"{self.generated:,} generated"] * bool(self.generated)
        named += [f"git: {each.events[0]}" for each in self.repositories[:1] if each.events]
        named += [each.summary for each in self.databases]
        return ", ".join(named) or "none"
