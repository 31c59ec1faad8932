import click

from pgfs.cli import quick
from pgfs.cli.options import json_option, place, place_options


@click.command()
@click.argument("ref", required=False)
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@json_option
@place_options
def rollback(ref: str | None, dry_run: bool, as_json: bool) -> None:
    """Take the whole tree back to REF, atomically.

    By default REF is the latest savepoint. Nothing is lost: a rollback can be rolled back.
    """
    quick.rollback(place(), ref, dry_run, as_json)
