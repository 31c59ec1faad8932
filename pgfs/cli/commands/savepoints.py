import click

from pgfs.cli import output
from pgfs.cli.options import json_option, latest, limit_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.savepoints import Savepoint
from pgfs.model.versions import spell


@click.command(cls=Command)
@limit_option
@json_option
@place_options
def savepoints(limit: int | None, as_json: bool) -> None:
    """List the savepoints, oldest first.

    Examples:
        pgfs savepoints -n 5
    """
    found = latest(open_workspace().history().savepoints(), limit)
    if as_json:
        output.json(found)
    elif found:
        rows = [(s.name, spell(s.version), output.moment(s.created_at), s.actor, _remarks(s)) for s in found]
        output.table(rows, ("NAME", "VERSION", "CREATED", "ACTOR", "MESSAGE"))
    elif limit != 0:
        output.note("There are no savepoints yet. Take one with: pgfs savepoint NAME")


def _remarks(saved: Savepoint) -> str:
    carried = [f"{key}={value}" for key, value in saved.metadata.items()]
    carried += [f"attached: {each.name}" for each in saved.attachments]
    carried += [f"expires {output.moment(saved.expires_at)}"] * bool(saved.expires_at)
    return " ".join(filter(None, [saved.message, f"({', '.join(carried)})" * bool(carried)]))
