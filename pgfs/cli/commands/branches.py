import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.versions import spell


@click.command(cls=Command)
@json_option
@place_options
def branches(as_json: bool) -> None:
    """List the branches, oldest first.

    Examples:
        pgfs branches
    """
    from pgfs.api.branches import forks

    workspace = open_workspace()
    found = forks.list_branches(workspace)
    if as_json:
        output.json(found)
        return
    rows = [
        (
            f"{'*' if b.name == workspace.branch.name else ' '} {b.name}",
            f"{b.parent} {spell(b.base)}" if b.base else "-",
            f"{b.operations:,}",
            output.moment(b.changed_at),
            ", ".join(b.mounts),
        )
        for b in found
    ]
    output.table(rows, ("  NAME", "FORKED FROM", "OPERATIONS", "CHANGED", "MOUNTED AT"))
