import click

from pgfs.cli import quick
from pgfs.cli.options import json_option, place, place_options


@click.command()
@click.argument("name", required=False)
@click.option("-m", "--message", metavar="TEXT", help="Say what it is for.")
@json_option
@place_options
def savepoint(name: str | None, message: str | None, as_json: bool) -> None:
    """Name the present. It copies nothing."""
    quick.savepoint(place(), name, message, as_json)
