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
    """Take back your last step, rollback, merge or other edit.

    Use this when you regret a rollback, restore, revert, replay, merge, import or step. Run it again to go
    further back, or run `pgfs redo` to reverse it. It does not take back what you did outside a step, such as
    an `rm` in your own shell: use `pgfs restore` or `pgfs rollback` for that. To take back several steps or
    all of an actor's work, use `pgfs revert`.

    To choose what to undo, give as REF either step:N or the version that the command printed. Without REF, if
    someone else's step is newer than your last action, pgfs names both, changes nothing and exits with 3.

    Later changes are kept. If they conflict with the undo, pgfs lists the paths, changes nothing and exits
    with 3.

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
