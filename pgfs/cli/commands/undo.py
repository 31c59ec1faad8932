import click

from pgfs.cli import edits, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.edits import Inverses


@click.command(cls=Command)
@click.argument("ref", type=values.REF, required=False)
@edits.late_option
@edits.inverse_options
@edits.side_options
@edits.edit_options
@place_options
def undo(
    ref: str | None,
    include_late: bool,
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
    """Take back a step, rollback, merge or other edit.

    REF is step:N, or the version that a command printed. By default it is your latest action,
    and you can repeat that to go further back; but if someone else's step is newer, nothing
    changes, both are named and the status is 3.

    What was written since then stays; if that conflicts, the paths are listed, nothing changes
    and the status is 3.

    Examples:
        pgfs undo --dry-run
        pgfs undo step:42
    """
    from pgfs.api.edits import merge_restore_undo

    prefer = edits.preferred(ours, theirs)
    edits.perform_reversal(
        lambda: merge_restore_undo.undo(
            open_workspace(),
            ref,
            prefer=prefer,
            include_late=include_late,
            inverses=inverses,
            show=edits.showing(yes),
            stop_programs=stop_programs,
            force=force,
            dry_run=dry_run,
            expect=expect,
        ),
        dry_run,
        as_json,
        "There is nothing to undo.",
    )
