import click

from pgfs.cli import edits, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("ref", type=values.REF, required=False)
@edits.side_options
@edits.edit_options
@place_options
def redo(
    ref: str | None,
    ours: bool,
    theirs: bool,
    stop_programs: bool,
    force: bool,
    dry_run: bool,
    expect: str | None,
    as_json: bool,
) -> None:
    """Bring back what an undo took back.

    Use this when you regret a `pgfs undo`. If you regret a rollback, a restore or a revert, use `pgfs undo`
    instead.

    By default this reverses your latest undo. To choose another, give as REF the version that the undo
    printed, or the step or version that it undid. Changes made since then are kept.

    Examples:
        pgfs redo
        pgfs redo step:42
    """
    from pgfs.api.edits import merge_restore_undo

    prefer = edits.preferred(ours, theirs)
    edits.perform_reversal(
        lambda: merge_restore_undo.redo(
            open_workspace(),
            ref,
            prefer=prefer,
            stop_programs=stop_programs,
            force=force,
            dry_run=dry_run,
            expect=expect,
        ),
        dry_run,
        as_json,
        "There is nothing to redo.",
    )
