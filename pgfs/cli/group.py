"""The commands, as click parses them."""

import importlib
import keyword
import os

import click

from pgfs import __version__
from pgfs.cli import output
from pgfs.cli.options import place_options
from pgfs.cli.parsers import Group
from pgfs.errors import UsageError
from pgfs.model.sandboxes import CONFINED

COMMANDS = {
    "Start and stop": ["init", "mount", "unmount", "eject", "status", "workspaces"],
    "Save and go back": ["savepoint", "savepoints", "attachment", "rollback", "restore", "undo", "redo"],
    "Look at the past": ["log", "diff", "cat", "ls", "blame", "grep", "hash", "sql", "console"],
    "Try things on a branch": ["fork", "branches", "review", "merge", "db"],
    "Work in steps": ["run", "tasks", "steps", "revert", "replay", "bisect", "effect", "effects", "ps", "stop"],
    "Connect and guard agents": ["hooks", "mcp", "policy", "approvals", "approve", "decisions"],
    "Copy and back up": ["import", "export", "backup", "drill", "drills"],
    "Free space and erase": ["du", "quota", "retention", "gc", "delete", "undelete", "purge"],
    "Share, encrypt and store": ["token", "key", "objects"],
    "Set up and check": ["completion", "server", "service", "doctor", "check", "health", "metrics"],
}


class _Commands(Group):
    """Imports a command only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        name = cmd_name + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = getattr(importlib.import_module(f"pgfs.cli.commands.{name}"), name)
        if CONFINED in os.environ:
            from pgfs.cli.sandbox_relay import confined

            return confined(cmd_name, command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in (names := self.list_commands(ctx)) and not ctx.resilient_parsing:
            import difflib

            near = " or ".join(difflib.get_close_matches(args[0], names, 2, 0.7))
            hint = f"did you mean {near}? " * bool(near) + "pgfs --help lists them all"
            raise UsageError(f'There is no command "{args[0]}".', hint)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in COMMANDS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(f"{name:10}", c.get_short_help_str(66)) for name, c in commands.items() if c])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="pgfs %(version)s")
@place_options
def pgfs() -> None:
    """A filesystem that logs every write to PostgreSQL, so that you can take any of them back.

    A workspace holds one project and its history. The tree is all its files at one moment. A step is one
    `pgfs run` or one tool call of an agent. An actor is the user or agent who made a change.

    A REF names a tree. It is a savepoint, a branch, `now`, a version (v68719476741), step:42 (just after that
    step), step:42^ (just before it), task:3 and task:3^ likewise, or a time: 14:03, "2026-12-25 14:03", "10m ago",
    @1798207387.5.
    BRANCH@REF is a REF on another branch.

    `pgfs COMMAND --help` explains a command, with examples.

    Examples:
        pgfs init ~/project
        pgfs savepoint before-agent
        pgfs diff --stat
        pgfs rollback
    """


def complete(request: str) -> None:
    from pgfs.cli import shell_completion

    shell = request.removesuffix("_complete")
    if shell not in shell_completion.SHELLS:
        raise UsageError(f'"{request}" is not a request for completions.', "pgfs completion --help")
    output.write(os.fsencode(shell_completion.completer(pgfs, shell).complete()) + b"\n")
    output.flush()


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
