import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.model.reports import spell


@click.command()
@click.argument("name", required=False)
@click.option("-m", "--message", metavar="TEXT", help="Say what it is for.")
@json_option
@place_options
def savepoint(name: str | None, message: str | None, as_json: bool) -> None:
    """Name the present. It copies nothing."""
    saved = open_workspace().savepoint(name, message)
    if as_json:
        output.json(saved)
    else:
        output.say(f"Saved {saved.name} at {spell(saved.version)}.")
