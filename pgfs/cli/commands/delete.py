from functools import partial

import click

from pgfs.cli import output, values
from pgfs.cli.confirmation import ask
from pgfs.cli.options import json_option, open_workspace, place, place_options, yes_option
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model import names
from pgfs.model.versions import spell


@click.command(cls=Command)
@click.argument("kind", type=click.Choice(["savepoint", "branch", "workspace"]))
@click.argument("name", type=values.OF_KIND)
@yes_option
@click.option("--now", is_flag=True, help="Erase the workspace immediately. It cannot be brought back.")
@click.option("--dry-run", is_flag=True, help="Say what would be deleted, and delete nothing.")
@json_option
@place_options
def delete(kind: str, name: str, yes: bool, now: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a savepoint, a branch, or a whole workspace.

    Forks that were made from the savepoint or branch are not affected. `pgfs undelete` can bring a branch or
    a workspace back for 14 days, or for as long as `pgfs retention` says. After that, gc erases it.

    Examples:
        pgfs delete branch try-1
        pgfs delete savepoint save-1 --yes
    """
    from pgfs.api.branches import deletion

    if now and kind != "workspace":
        raise UsageError("Only a workspace can be erased at once.", "delete it, and run pgfs gc --keep DURATION")
    if kind == "workspace":
        from pgfs.api.handle import WorkspaceHandle

        names.validate(name, "workspace")
        named = WorkspaceHandle.open(place().directory, name, place().dsn)
        act = partial(deletion.delete_workspace, click.get_current_context().with_resource(named), now=now)
        what = f"workspace {name} and all its history" + ", for good" * now
        back = place()._replace(directory=".", workspace=None)
    else:
        workspace = open_workspace()
        act = partial(deletion.delete_branch if kind == "branch" else deletion.delete_savepoint, workspace, name)
        what, back = f"{kind} {name}", place()._replace(workspace=place().workspace and workspace.branch.workspace)
    done = act(dry_run=True)
    if not dry_run:
        if not yes:
            ask(f"Deleting {what}", f"Delete {what}?", "Nothing was deleted.")
        done = act(dry_run=False)
    if as_json:
        output.json(done)
    else:
        kept = f" Its tree is {spell(done.version)}." if done.version else ""
        if done.expires_at:
            kept += f" Until {output.moment(done.expires_at)}, {back.command('undelete', kind, name)} brings it back."
        output.say(f"{'Would delete' if dry_run else 'Deleted'} {what}.{kept}")
        for note in done.notes:
            output.note(note)
