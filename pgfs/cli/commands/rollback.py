import os

import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.model.dsn import Dsn
from pgfs.model.reports import spell


@click.command()
@click.argument("ref", required=False)
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@json_option
@place_options
def rollback(ref: str | None, dry_run: bool, as_json: bool) -> None:
    """Take the whole tree back to REF, atomically.

    By default REF is the latest savepoint. Nothing is lost: a rollback can be rolled back.
    """
    done = open_workspace().rollback(ref, dry_run)
    version = spell(done.target)
    target = version if done.ref in (version, done.target) else f"{done.ref} ({version})"
    if as_json:
        output.json(done)
    elif done.changes is not None:
        from pgfs.cli.differences import name_status

        for difference in done.changes:
            output.line(name_status(difference))
        output.note(f"Rolling back to {target} would change {output.count(len(done.changes), 'path')}.")
    elif done.version is None:
        output.say(f"The tree is at {target} already.")
    else:
        directory, workspace, dsn = place()
        where = ("-w", workspace) if workspace else ("-C", directory) if directory != "." else ()
        server = ("--dsn", str(Dsn.parse(dsn))) if dsn else ()
        output.say(f"Rolled back to {target}.")
        output.say(f"To undo that: {output.command(*server, *where, 'rollback', spell(done.replaced))}")
    for holder in done.open_for_writing:
        output.note(
            f"{holder.process or 'A process'} (pid {holder.pid or 'unknown'}) has {holder.path} open for writing."
        )
    if done.version and not _current_directory_exists():
        output.note('The directory that you are in was deleted. If it is back, enter it with: cd "$PWD"')


def _current_directory_exists() -> bool:
    try:
        return bool(os.getcwd())
    except OSError:
        return False
