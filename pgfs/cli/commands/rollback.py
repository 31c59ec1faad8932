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
    """Take the whole tree back to REF, atomically.

    By default REF is the latest savepoint. Nothing is lost: a rollback can be rolled back.

    Examples:
        pgfs rollback
        pgfs rollback "10m ago" --dry-run
    """
    fast_path.rollback(place(), ref, dry_run, as_json, expect, stop_programs, force)
