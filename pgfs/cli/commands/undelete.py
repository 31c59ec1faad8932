import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_server, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("kind", type=click.Choice(["branch", "workspace"]))
@click.argument("name", required=False)
@click.option(
    "--as", "new_name", metavar="NAME", help="Bring it back under this name, for example if its old name is in use."
)
@json_option
@place_options
def undelete(kind: str, name: str | None, new_name: str | None, as_json: bool) -> None:
    """Bring back a deleted branch or workspace.

    Without NAME, this lists those that can still be brought back. For a deleted file, use `pgfs log
    --deleted` and `pgfs restore`.

    Examples:
        pgfs undelete branch
        pgfs undelete branch try-1
    """
    from pgfs.api.branches import deletion

    if name is not None:
        if kind == "branch":
            name = deletion.undelete_branch(open_workspace(), name, new_name=new_name)
        else:
            name = deletion.undelete_workspace(open_server(), name, new_name)
        output.json({"kind": kind, "name": name}) if as_json else output.say(f"Brought back {kind} {name}.")
        return
    found = (
        deletion.deleted_branches(open_workspace()) if kind == "branch" else deletion.deleted_workspaces(open_server())
    )
    if as_json:
        output.json(found)
    elif found:
        rows = [
            (each.name, output.moment(each.deleted_at), output.moment(each.expires_at), each.full_name)
            for each in found
        ]
        output.table(rows, (kind.upper(), "DELETED", "KEPT UNTIL", "FULL NAME"))
    else:
        output.note(f"There is no deleted {kind} to bring back.")
