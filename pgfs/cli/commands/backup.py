import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from pgfs.cli import output, transfers, values
from pgfs.cli.options import exit_on_signals, json_option, open_server, open_workspace, place, place_options
from pgfs.cli.parsers import Group
from pgfs.errors import UsageError
from pgfs.model.backups import Backup, IncompleteBackupError
from pgfs.util import sizes

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_VALUED = ("--since", "--as", "--dsn", "-w", "--workspace", "-C")


class _CreatesByDefault(Group):
    """Treats `pgfs backup FILE` as `pgfs backup create FILE`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = 0
        while first < len(args) and args[first].startswith("-") and args[first] not in ("-", "--"):
            first += 1 + (args[first] in _VALUED)
        if first < len(args) and args[first] in self.commands:
            args = [args[first], *args[:first], *args[first + 1 :]]
        elif args[:1] not in (["-h"], ["--help"]) and (args or not ctx.resilient_parsing):
            args = ["create", *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        if incomplete.startswith("-"):
            return create.shell_complete(create.make_context("create", [], ctx, resilient_parsing=True), incomplete)
        return super().shell_complete(ctx, incomplete) or values.FILE.shell_complete(ctx, create.params[0], incomplete)


@click.group(cls=_CreatesByDefault)
def backup() -> None:
    """Back up a workspace with its history, or restore one.

    `pgfs backup FILE` is short for `pgfs backup create FILE`.

    Examples:
        pgfs backup ~/full.pgfs
        pgfs backup ~/monday.pgfs --since ~/full.pgfs
        pgfs backup restore ~/full.pgfs --as copy
    """


@backup.command()
@click.argument("file", type=values.FILE, default="-")
@click.option(
    "--since",
    type=values.FILE,
    metavar="EARLIER",
    help="Write an increment: only what was added since the backup EARLIER.",
)
@json_option
@place_options
def create(file: str, since: str | None, as_json: bool) -> None:
    """Write all branches and their history to a new FILE, or to stdout.

    Mounts keep working during the backup.

    Examples:
        pgfs backup ~/full.pgfs
        pgfs backup ~/monday.pgfs --since ~/full.pgfs
    """
    from pgfs.api.transfer import backups

    is_piped = file == "-"
    if is_piped and as_json:
        raise UsageError("The backup and --json cannot both go to stdout.", "give a FILE, or leave out --json")
    exit_on_signals()
    destination = sys.stdout.buffer if is_piped else place().path(file, "FILE")
    earlier = None if since is None else transfers.backup_sources([since])[0]
    try:
        with _reporting(as_json), transfers.bulk_work() as show:
            done = backups.create(open_workspace(), destination, since=earlier, progress=show)
    except BrokenPipeError:
        raise output.ClosedPipe from None
    if as_json:
        output.json(done)
    elif not is_piped:
        output.note(f"Wrote {_described(done)}.")


@backup.command()
@click.argument("files", type=values.FILE, metavar="FILE...", nargs=-1, required=True)
@json_option
@place_options
def verify(files: tuple[str, ...], as_json: bool) -> None:
    """Check that backup files are intact, and form an unbroken chain.

    Give the full backup first, then its increments in order. This needs no database. `pgfs drill --backup`
    goes further: it restores the backups and reads every file.

    Examples:
        pgfs backup verify ~/full.pgfs ~/monday.pgfs
    """
    from pgfs.api.transfer import backups

    with _reporting(as_json), transfers.bulk_work() as show:
        found = backups.verify(*transfers.backup_sources(files), progress=show)
    if as_json:
        output.json(found)
        return
    for each in found:
        output.say(f"Verified {_described(each)}.")
    if found[0].since:
        output.note(f"A restore also needs backup {found[0].since}, and all backups before that one.")


@backup.command()
@click.argument("files", type=values.FILE, metavar="FULL [INCREMENTAL...]", nargs=-1, required=True)
@click.option("--as", "name", metavar="NAME", help="The name of the new workspace. Default: its original name.")
@click.option("--dry-run", is_flag=True, help="Read the backups, say how much room they need, and restore nothing.")
@json_option
@place_options
def restore(files: tuple[str, ...], name: str | None, dry_run: bool, as_json: bool) -> None:
    """Create a new workspace from a full backup and its increments.

    A FILE of - reads stdin. The workspace appears only after all of it has passed `pgfs check`, and it never
    replaces an existing workspace.

    Examples:
        pgfs backup restore ~/full.pgfs ~/monday.pgfs --as copy
    """
    from pgfs.api.transfer import backups

    if place().workspace:
        raise UsageError("A restore creates a new workspace, so it does not take -w.", "use --as NAME")
    if dry_run:
        with transfers.bulk_work() as show:
            plan = backups.plan_restore(open_server(), transfers.backup_sources(files), name, show)
        would = f"Would restore {plan.workspace}, which takes about {sizes.spell(plan.bytes)}."
        output.json(plan) if as_json else output.say(would)
        return
    with _reporting(as_json), transfers.bulk_work() as show:
        done = backups.restore(open_server(), transfers.backup_sources(files), name, show)
    if as_json:
        output.json(done)
        return
    totals = f"{output.count(done.check.operations, 'operation')} and {output.count(done.check.chunks, 'chunk')}"
    output.say(f"Restored {done.workspace} as of {output.moment(done.backups[-1].taken_at)}, and checked its {totals}.")
    output.note(f"To use it: {place()._replace(directory='.').command('mount', 'DIR', '-w', done.workspace)}")


@contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except IncompleteBackupError as error:
        if as_json:
            output.json(error.result)
            output.flush()
        raise


def _described(b: Backup) -> str:
    return (
        f"{b.path or 'the stream'}: {'increment' if b.since else 'full backup'} {b.id} of {b.workspace} at"
        f" {output.moment(b.taken_at)}, {output.count(sum(b.rows.values()), 'row')}"
        f" in {sizes.spell(b.bytes)}"
    )
