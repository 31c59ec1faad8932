"""The types of arguments and options. Each type has one name in the help, and one kind of tab completion."""

from typing import TYPE_CHECKING

import click

from pgfs.cli.parsers import has_dashes
from pgfs.errors import UsageError
from pgfs.util import durations

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class Completed(click.types.StringParamType):
    """A string with tab completion. The service layer validates it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> "list[CompletionItem]":
        from pgfs.cli.suggestions import suggest

        return suggest(ctx, "path" if has_dashes(ctx) else self.name, incomplete)


REF, SAVEPOINT, BRANCH, WORKSPACE = map(Completed, ("ref", "savepoint", "branch", "workspace"))
STEP, TASK, ACTOR, TOKEN, AGENT = map(Completed, ("step", "task", "actor", "token", "agent"))
PATH, FILE, DIR = map(Completed, ("path", "file", "dir"))
FORMER_PATH = Completed("former")
"""A path in the tree that may have been deleted."""
OF_KIND = Completed("kind")
"""The name of a savepoint, branch or workspace, as the argument `kind` says."""


class Duration(click.types.FloatParamType):
    """In seconds."""

    name = "duration"

    def __init__(self, least: float = 0, most: float = durations.LONGEST) -> None:
        self._least, self._most = least, most

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds = durations.seconds(str(value))
        if not self._least <= seconds <= self._most:
            bounds = f"from {durations.spell(self._least)} to {durations.spell(self._most)}"
            raise UsageError(f"{param.opts[-1] if param else 'It'} cannot be {value}.", f"give a duration {bounds}")
        return seconds
