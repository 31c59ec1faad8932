import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.disk_usage import Quota
from pgfs.util import sizes


@click.command(cls=Command)
@click.argument("size", required=False, metavar="[SIZE|off]")
@json_option
@place_options
def quota(size: str | None, as_json: bool) -> None:
    """Show or set how much the workspace may store.

    Write SIZE like 10G or 500MiB. The quota covers all branches and their history. Once it is reached, pgfs
    refuses new data, but you can still delete files, roll back and run gc.

    Examples:
        pgfs quota 10G
        pgfs quota off
    """
    from pgfs.api.limits import quotas

    workspace = open_workspace()
    found = quotas.quota(workspace) if size is None else quotas.set_quota(workspace, size)
    if as_json:
        output.json(found)
    else:
        output.say(f"{workspace.branch.workspace} stores {describe(found)}")


def describe(found: Quota) -> str:
    if found.limit is None:
        return f"{sizes.spell(found.stored)}, and has no quota."
    text = f"{sizes.spell(found.stored)} of {sizes.spell(found.limit)} ({100 * found.stored // found.limit}%)."
    return text + " New data is refused: see pgfs du and pgfs gc." * found.reached
