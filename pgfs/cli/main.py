"""The `pgfs` program."""

import importlib
import keyword
import os
import re
import signal
import sys
from typing import NoReturn

import click

from pgfs import __version__
from pgfs.cli import output
from pgfs.cli.options import place_options
from pgfs.errors import PgfsError, UsageError
from pgfs.model.dsn import SECRETS, Dsn

COMMANDS = {
    "Work": ["init", "mount", "unmount", "status", "workspaces"],
    "Undo": ["savepoint", "savepoints", "rollback", "restore", "undo", "redo"],
    "Try things": ["fork", "branches", "run", "merge"],
    "Look back": ["log", "diff", "cat", "ls", "blame", "grep", "hash", "sql"],
    "Move in and out": ["import", "export", "eject"],
    "Maintain": ["delete", "check", "server", "service", "doctor"],
}
_LOOKS_LIKE_DSN = re.compile(r"(-\w|--[\w-]+=)?(postgres(ql)?://|(\w+\s*=.*\s)?password\s*=)", re.DOTALL)
_DSN_HANDOVER = "PGFS_DSN_ARGUMENT"


class _Commands(click.Group):
    """Imports a command only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        name = cmd_name + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = getattr(importlib.import_module(f"pgfs.cli.commands.{name}"), name)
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

    A REF is a savepoint, a branch, a version (v68719476741), `now`, or a time: 14:03,
    "2026-12-25 14:03", "10m ago", @1798207387.5. BRANCH@REF reads one on another branch.
    """


def main() -> NoReturn:
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        arguments = _without_visible_password(sys.argv[1:])
        status = pgfs.main(arguments, "pgfs", standalone_mode=False) or 0
        sys.stdout.flush()
    except PgfsError as error:
        output.failure(error.cause, error.hint)
        status = error.exit_status
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.UsageError as error:
        output.failure(error.format_message(), f"{error.ctx.command_path if error.ctx else 'pgfs'} --help")
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    except (BrokenPipeError, output.ClosedPipe):
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        output.failure(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", "pgfs doctor")
        os._exit(1)
    except Exception as error:
        if os.environ.get("PGFS_DEBUG"):
            raise
        output.failure(f"pgfs has a bug: {error!r}.", "run the command again with PGFS_DEBUG=1, and report its output")
        status = 1
    sys.exit(status)


def _without_visible_password(arguments: list[str]) -> list[str]:
    """Anyone can list a process's arguments. If --dsn holds a password, start again with it out of sight."""
    handed_over = os.environ.pop(_DSN_HANDOVER, None)
    for index, argument in enumerate(arguments):
        if argument == "--":
            break
        prefix = "--dsn=" if argument.startswith("--dsn=") else ""
        if not prefix and arguments[index - 1 : index] != ["--dsn"]:
            is_text = arguments[index - 1 : index] in (["-m"], ["--message"]) or "grep" in arguments[:index]
            if _LOOKS_LIKE_DSN.match(argument) and not is_text:
                raise UsageError(f"Argument {index + 1} looks like a DSN.", "give it after --dsn, or in PGFS_DSN")
        else:
            text = argument.removeprefix(prefix)
            if handed_over and text == str(Dsn.parse(handed_over)):
                return [*arguments[:index], prefix + handed_over, *arguments[index + 1 :]]
            if not handed_over and SECRETS & (dsn := Dsn.parse(text)).settings.keys():
                start = sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
                masked = [*start, *arguments[:index], prefix + str(dsn), *arguments[index + 1 :]]
                os.execve(sys.executable, masked, os.environ | {_DSN_HANDOVER: text})
    return arguments
