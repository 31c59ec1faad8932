import click

from pgfs.cli import edits, output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import PathsAfterDashes, paths_after_dashes
from pgfs.errors import UsageError


@click.command(cls=PathsAfterDashes)
@click.argument("ref", type=values.BRANCH, metavar="BRANCH [-- PATH...]")
@click.argument("stray", type=values.PATH, nargs=-1, metavar="")
@edits.side_options
@click.option("--include-ignored", is_flag=True, help="Also merge the paths that git ignores.")
@click.option(
    "--driver",
    "rules",
    multiple=True,
    metavar="GLOB=DRIVER",
    help="How to merge files that match GLOB: text, union, json, ours, theirs, binary, or a command that takes %O"
    " %A %B, as in git.",
)
@edits.edit_options
@place_options
def merge(
    ref: str,
    stray: tuple[str, ...],
    ours: bool,
    theirs: bool,
    include_ignored: bool,
    rules: tuple[str, ...],
    stop_programs: bool,
    force: bool,
    dry_run: bool,
    expect: str | None,
    as_json: bool,
) -> None:
    """Merge another branch's changes into this one, atomically.

    The merge is three-way, works line by line in text files, and follows renames. If there are conflicts,
    pgfs lists them all, changes nothing and exits with 3. BRANCH may be any ref. With PATH, only changes to
    those paths are merged.

    Examples:
        pgfs merge try-1 --dry-run
        pgfs merge try-1 --theirs -- src
    """
    from pgfs.api.edits import merge_restore_undo

    if stray:
        raise UsageError(
            "A merge takes one branch, and paths only after --.", output.command("merge", ref, "--", *stray)
        )
    prefer, drivers = edits.preferred(ours, theirs), dict(map(_rule, rules))
    edits.perform(
        lambda: merge_restore_undo.merge(
            open_workspace(),
            ref,
            *paths_after_dashes(),
            prefer=prefer,
            include_ignored=include_ignored,
            drivers=drivers,
            stop_programs=stop_programs,
            force=force,
            dry_run=dry_run,
            expect=expect,
        ),
        dry_run,
        as_json,
        lambda _: f"Merged {ref}",
        f"There is nothing to merge from {ref}.",
    )


def _rule(text: str) -> tuple[str, str]:
    glob, equals, driver = text.partition("=")
    if not equals:
        raise UsageError(f'--driver "{text}" has no "=".', "write it as in --driver '*.json=json'")
    return glob, driver
