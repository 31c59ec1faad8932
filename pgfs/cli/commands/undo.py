import click

from pgfs.cli import edits
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.edits import Inverses, name_of_reversed


@click.command(cls=Command)
@edits.inverse_options
@edits.side_options
@edits.edit_options
@place_options
def undo(
    inverses: Inverses,
    yes: bool,
    ours: bool,
    theirs: bool,
    stop_programs: bool,
    force: bool,
    dry_run: bool,
    expect: str | None,
    as_json: bool,
) -> None:
    """Take back your latest step, rollback, merge or other edit.

    Repeat it to go further back. What was written since then stays; if that conflicts, the
    paths are listed, nothing changes and the status is 3.

    Examples:
        pgfs undo --dry-run
        pgfs undo
    """
    prefer = edits.preferred(ours, theirs)
    edits.perform(
        lambda: open_workspace().undo(
            prefer=prefer,
            inverses=inverses,
            show=edits.showing(yes),
            stop_programs=stop_programs,
            force=force,
            dry_run=dry_run,
            expect=expect,
        ),
        dry_run,
        as_json,
        lambda edit: f"Undid {name_of_reversed(edit.reversed_kind, edit.reversed_step)}",
        "There is nothing to undo.",
    )
