import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.model.reports import spell


@click.command()
@json_option
@place_options
def savepoints(as_json: bool) -> None:
    """List the savepoints, oldest first."""
    found = open_workspace().history().savepoints()
    if as_json:
        output.json(found)
    elif found:
        rows = [(s.name, spell(s.version), output.moment(s.created_at), s.actor, s.message) for s in found]
        output.table(rows, ("NAME", "VERSION", "CREATED", "ACTOR", "MESSAGE"))
    else:
        output.note("There are no savepoints yet. Take one with: pgfs savepoint NAME")
