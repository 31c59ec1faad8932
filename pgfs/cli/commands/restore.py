import click

from pgfs.cli import edits, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("ref", type=values.REF)
@click.argument("paths", type=values.FORMER_PATH, metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--skip-thinned", is_flag=True, help="Restore what is left of a path that gc has thinned, or else nothing."
)
@edits.edit_options
@place_options
def restore(
    ref: str,
    paths: tuple[str, ...],
    skip_thinned: bool,
    stop_programs: bool,
    force: bool,
    dry_run: bool,
    expect: str | None,
    as_json: bool,
) -> None:
    """Make some paths as they were at REF, atomically.

    REF may be on any branch. What a directory did not hold then is removed from it, and the
    rest of the tree stays as it is. `pgfs log --deleted` gives the ref for something removed.

    Examples:
        pgfs restore before-agent src/main.py
        pgfs restore "try-1@1h ago" docs
    """
    from pgfs.api.edits import merge_restore_undo

    edits.perform(
        lambda: merge_restore_undo.restore(
            open_workspace(),
            ref,
            *paths,
            skip_thinned=skip_thinned,
            stop_programs=stop_programs,
            force=force,
            dry_run=dry_run,
            expect=expect,
        ),
        dry_run,
        as_json,
        lambda _: f"Restored from {ref}",
        f"That is as in {ref} already.",
    )
