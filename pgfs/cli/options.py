"""The options that commands share, and the helpers that read them.

-C, -w and --dsn work both before the command's name and after it.
"""

import re
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

from pgfs.cli import output, values
from pgfs.cli.place import CommandContext
from pgfs.cli.values import Duration

if TYPE_CHECKING:
    from pgfs.api.connection import ServerConnection
    from pgfs.api.handle import WorkspaceHandle

T = TypeVar("T")
_OPENED = "pgfs.opened_workspace"

F = TypeVar("F", bound=Callable[..., object])


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[f"pgfs.{option.name}"] = value


def place_options(command: F) -> F:
    for names, kind, metavar, text in (
        (("--dsn",), None, "DSN", "The PostgreSQL server. Default: PGFS_DSN, or else the private server."),
        (
            ("-w", "--workspace"),
            values.WORKSPACE,
            "NAME[/BRANCH]",
            "The workspace. Default: the one that this directory belongs to.",
        ),
        (("-C", "directory"), values.DIR, "DIR", "Act as if started in DIR."),
    ):
        option = click.option(*names, type=kind, metavar=metavar, help=text, expose_value=False, callback=_remember)
        command = option(command)
    return command


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit_option = click.option("-n", "--limit", type=click.IntRange(0), metavar="N", help="Show only the latest N.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
encrypt_option = click.option(
    "--encrypt", is_flag=True, help="Encrypt the content of the new workspace. See pgfs key create."
)
key_file_option = click.option(
    "--key-file",
    type=values.FILE,
    help="The encryption key. Default: PGFS_KEY_FILE, PGFS_KEY, or the file that was last used.",
)


def latest(items: list[T], limit: int | None) -> list[T]:
    return items if limit is None else items[max(len(items) - limit, 0) :]


def filter_options(command: F) -> F:
    command = click.option(
        "--no-ignored", "ignored", flag_value=False, default=True, help="Leave out .git and what git ignores."
    )(command)
    text = "Leave out the paths that match GLOB, which is written as in .gitignore. Can be repeated."
    return click.option("--exclude", multiple=True, metavar="GLOB", help=text)(command)


def place() -> CommandContext:
    meta = click.get_current_context().meta
    return CommandContext(
        **{field: meta[f"pgfs.{field}"] for field in CommandContext._fields if f"pgfs.{field}" in meta}
    ).checked()


def note_warnings(warnings: list[str]) -> None:
    """A `pgfs db` command in one gets this command's -C, -w and --dsn."""
    for warning in warnings:
        output.note("warning: " + re.sub(r": pgfs (-w \S+ )?db ", lambda _: f": {place().command('db')} ", warning))


def open_workspace() -> "WorkspaceHandle":
    """A command's later calls get the same one."""
    from pgfs.api.handle import WorkspaceHandle

    context = click.get_current_context()
    if _OPENED not in context.meta:
        context.meta[_OPENED] = context.with_resource(WorkspaceHandle.open(*place()))
    opened: WorkspaceHandle = context.meta[_OPENED]
    return opened


def open_server() -> "ServerConnection":
    from pgfs.api.handle import server_here

    directory, _, dsn = place()
    return click.get_current_context().with_resource(server_here(directory, dsn))


def exit_on_signals() -> None:
    """Turns SIGTERM and SIGHUP into SystemExit, so that cleanup runs and scratch mounts are removed."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


timeout_option = click.option(
    "--timeout", type=Duration(1, 3600), default="4s",
    help="How long to wait for a mount's daemon to answer, and then for its database. Default: 4s.",
)  # fmt: skip
lag_option = click.option(
    "--max-lag", type=Duration(1, 86400), default="30s",
    help="A mount is unhealthy if it takes longer than this to commit, to get the write lease, or to catch up with"
    " other mounts. Default: 30s.",
)  # fmt: skip
