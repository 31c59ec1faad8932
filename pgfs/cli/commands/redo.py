import click

from pgfs.cli import edits
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.edits import name_of_reversed


@click.command(cls=Command)
@edits.side_options
@edits.edit_options
@place_options
def redo(
    ours: bool, theirs: bool, stop_programs: bool, force: bool, dry_run: bool, expect: str | None, as_json: bool
) -> None:
    """Bring back what your latest undo took back.

    Examples:
        pgfs redo
    """
    prefer = edits.preferred(ours, theirs)
    edits.perform(
        lambda: open_workspace().redo(
            prefer=prefer, stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect
        ),
        dry_run,
        as_json,
        lambda edit: f"Redid {name_of_reversed(edit.reversed_kind, edit.reversed_step)}",
        "There is nothing to redo.",
    )
