import click

from pgfs.cli import fast_path, values
from pgfs.cli.edits import edit_options
from pgfs.cli.options import place, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("ref", type=values.REF, required=False)
@edit_options
@place_options
def rollback(
    ref: str | None, stop_programs: bool, force: bool, dry_run: bool, expect: str | None, as_json: bool
) -> None:
    """Put the whole tree back as it was at REF.

    Use this when you want to discard everyone's changes since some moment. To put back only some paths, use
    `pgfs restore`. To take back only one step or one actor, use `pgfs revert`.

    REF defaults to the latest savepoint. The rollback is atomic and erases nothing: the discarded changes
    stay in history, and `pgfs undo` brings them back.

    Examples:
        pgfs rollback
        pgfs rollback "10m ago" --dry-run
    """
    fast_path.rollback(place(), ref, dry_run, as_json, expect, stop_programs, force)
