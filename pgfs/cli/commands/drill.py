import sys

import click

from pgfs.cli import output, transfers, values
from pgfs.cli.options import exit_on_signals, json_option, open_server, open_workspace, place, place_options
from pgfs.cli.parsers import PathsAfterDashes, paths_after_dashes
from pgfs.errors import PgfsError
from pgfs.model.backups import Drill
from pgfs.model.transfers import amount
from pgfs.model.versions import spell


class _ManyBackups(PathsAfterDashes):
    """click has no option that takes several values, which a glob needs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for index, word in enumerate(args):
            if word == "--":
                words += args[index:]
                break
            is_another = words[-2:-1] == ["--backup"] and (word == "-" or not word.startswith("-"))
            words += ["--backup"] * is_another + [word]
        return super().parse_args(ctx, words)


@click.command(cls=_ManyBackups)
@click.argument("ref", type=values.REF, metavar="[REF] [-- CMD [ARGUMENT...]]", required=False)
@click.option(
    "--backup",
    "files",
    type=values.FILE,
    metavar="FILE...",
    multiple=True,
    help="Restore from these files: a full backup, then its increments.",
)
@click.option("--timeout", type=values.Duration(), help="Fail if CMD takes longer than this.")
@json_option
@place_options
def drill(ref: str | None, files: tuple[str, ...], timeout: float | None, as_json: bool) -> None:
    """Test that a restore works, and record the result.

    pgfs restores REF into a scratch fork or, with --backup, into a scratch workspace. REF defaults to the
    latest savepoint, or to now if there is none. pgfs reads every byte through a mount and compares the
    result with the stored tree's hash. Then it runs CMD there, with the output on stderr. Your files are not
    touched.

    Examples:
        pgfs drill -- make test
        pgfs drill --backup ~/full.pgfs ~/monday.pgfs
    """
    from pgfs.api import discovery
    from pgfs.api.runs import restore_drills

    command = paths_after_dashes()
    given = transfers.backup_sources(files)
    exit_on_signals()
    with transfers.bulk_work() as show:
        if files and not place().workspace and not discovery.locate(discovery.absolute(place().directory)):
            done = restore_drills.of_backups(
                open_server(), None, ref, given, restore_drills.DrillOptions(command, sys.stderr, timeout, show)
            )
        else:
            done = restore_drills.drill(
                open_workspace(), ref, backups=given, command=command, output=sys.stderr, timeout=timeout, progress=show
            )
    name = f"Drill {done.id}" if done.id else "The drill"
    if as_json:
        output.json(done)
    elif done.passed:
        extras = " from the backup" * bool(files) + ", and ran the command" * bool(command)
        output.say(
            f"{name} passed in {done.seconds:,.1f} s: read {amount(done.entries or 0, done.bytes or 0)} of {done.ref}"
            f" ({spell(done.version or '')}){extras}."
        )
    if not done.passed:
        output.flush()
        raise PgfsError(f"{name} failed: {done.problem}", _hint(done, bool(files)))
    if not done.id:
        output.note("The drill is not recorded, since the workspace that was backed up is not on this server.")


def _hint(done: Drill, is_of_backups: bool) -> str:
    if is_of_backups:
        return "pgfs backup verify FILE... checks the files, and pgfs backup restore --as NAME gives a copy to look at"
    if done.command and done.hash:
        return f"to look at that tree: {place().command('fork', 'NAME', '--at', spell(done.version or ''))}"
    return place().command("check")
