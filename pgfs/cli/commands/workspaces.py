import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_server, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@json_option
@place_options
def workspaces(as_json: bool) -> None:
    """List the workspaces on the server.

    Examples:
        pgfs workspaces
    """
    from pgfs.api.monitoring.status import summaries

    found = summaries(open_server())
    if as_json:
        output.json(found)
    elif found:
        rows = [(w.name, ", ".join(w.branches), output.moment(w.changed_at), ", ".join(w.mounts)) for w in found]
        output.table(rows, ("WORKSPACE", "BRANCHES", "CHANGED", "MOUNTED AT"))
    else:
        output.note("There are no workspaces yet. Create one with: pgfs init DIR")
