import sys
from functools import partial

import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names
from pgfs.model.reports import spell


@click.command()
@click.argument("kind", type=click.Choice(["savepoint", "branch", "workspace"]))
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Say what would be deleted, and delete nothing.")
@json_option
@place_options
def delete(kind: str, name: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a savepoint, a branch, or a whole workspace.

    A savepoint or a branch only loses its name, and the forks made from it stay as they are.
    A workspace is erased for good, with all its branches and history.
    """
    if kind == "workspace":
        from pgfs.api.workspace import Workspace

        names.validate(name, "workspace")
        named = Workspace.open(place().directory, name, place().dsn)
        act, what = click.get_current_context().with_resource(named).delete, f"workspace {name} and all its history"
    else:
        workspace = open_workspace()
        act = partial(workspace.delete_branch if kind == "branch" else workspace.delete_savepoint, name)
        what = f"{kind} {name}"
    done = act(dry_run=True)
    if not dry_run:
        if not yes:
            _ask(what)
        done = act(dry_run=False)
    if as_json:
        output.json(done)
    else:
        kept = f" Its tree stays readable as {spell(done.version)}." if done.version else ""
        output.say(f"{'Deleted' if done.done else 'Would delete'} {what}.{kept}")


def _ask(what: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError(f"Deleting {what} needs your consent, and there is no terminal to ask on.", "add --yes")
    click.echo(output.safe(f"Delete {what}? [y/N] "), err=True, nl=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise PgfsError("Nothing was deleted.", "answer y, or add --yes")
