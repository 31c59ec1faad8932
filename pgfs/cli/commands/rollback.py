import click

from pgfs.cli import edits, output
from pgfs.cli.options import json_option, open_workspace, place_options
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
    done = open_workspace().rollback(ref, dry_run=dry_run)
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
        output.say(f"Rolled back to {target}.")
        output.say(f"To undo that: {edits.command_here('rollback', spell(done.replaced))}")
    if done.version:
        edits.note_aftermath(done.open_for_writing)
