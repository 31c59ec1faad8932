import click

from pgfs.cli import edits, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("ref", type=values.REF)
@click.argument("paths", type=values.FORMER_PATH, metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--skip-thinned",
    is_flag=True,
    help="If gc has removed the old content of a path, restore whatever is left of it instead of failing.",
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
    """Put some files or directories back as they were at REF.

    Use this when you have deleted or spoiled a few paths, and want to keep the rest of the tree as it is. For
    the whole tree, use `pgfs rollback`. To take back one step or one actor and keep other changes to the same
    files, use `pgfs revert`.

    The restore is atomic, and REF may be on any branch. A restored directory loses the files that it did not
    have at REF. For a deleted file, `pgfs log --deleted` gives the REF.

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
        f"Those paths are already as they were at {ref}.",
    )
