"""The commands, as click parses them."""

import importlib
import keyword
import os

import click

from pgfs import __version__
from pgfs.cli.options import place_options
from pgfs.errors import UsageError
from pgfs.model.sandboxes import CONFINED

COMMANDS = {
    "Work": ["init", "mount", "unmount", "status", "workspaces"],
    "Undo": ["savepoint", "savepoints", "attachment", "rollback", "restore", "undo", "redo"],
    "Try things": ["fork", "branches", "run", "ps", "stop", "merge"],
    "Steps": ["steps", "revert", "replay", "bisect", "effect", "effects"],
    "Guard": ["policy", "approvals", "approve", "decisions", "review"],
    "Agents": ["hooks", "mcp"],
    "Look back": ["console", "log", "diff", "cat", "ls", "blame", "grep", "hash", "sql"],
    "Move in and out": ["import", "export", "eject"],
    "Keep": ["gc", "retention", "token", "key", "du", "quota", "objects", "backup", "drill", "drills"],
    "Maintain": ["delete", "undelete", "purge", "check", "server", "service", "doctor"],
    "Watch": ["health", "metrics"],
}


class _Commands(click.Group):
    """Imports a command only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        name = cmd_name + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = getattr(importlib.import_module(f"pgfs.cli.commands.{name}"), name)
        if CONFINED in os.environ:
            from pgfs.cli.confinement import confined

            return confined(cmd_name, command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in COMMANDS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(f"{name:10}", c.get_short_help_str(66)) for name, c in commands.items() if c])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="pgfs %(version)s")
@place_options
def pgfs() -> None:
    """A filesystem that logs every write to PostgreSQL, so that any of them can be taken back.

    A REF is a savepoint, a branch, a version (v68719476741), `now`, step:42 or step:42^ (just
    before it), or a time: 14:03, "2026-12-25 14:03", "10m ago", @1798207387.5. BRANCH@REF reads
    one on another branch.
    """


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    try:
        return int(pgfs.main(arguments, "pgfs", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        raise UsageError(error.format_message(), f"{error.ctx.command_path if error.ctx else 'pgfs'} --help") from None
    except click.Abort:
        raise KeyboardInterrupt from None
