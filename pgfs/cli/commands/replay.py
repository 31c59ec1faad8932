import click

from pgfs.cli import edits, step_output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.option(
    "--step",
    "given",
    type=values.STEP,
    multiple=True,
    required=True,
    metavar="N",
    help="The steps to replay: a number, a list (4,7) or a range (4-9).",
)
@click.option("--onto", type=values.BRANCH, help="The branch to change. Default: the current one.")
@edits.side_options
@edits.edit_options
@place_options
def replay(
    given: tuple[str, ...],
    onto: str | None,
    ours: bool,
    theirs: bool,
    stop_programs: bool,
    force: bool,
    dry_run: bool,
    expect: str | None,
    as_json: bool,
) -> None:
    """Copy the changes of some steps to another branch.

    This is like `git cherry-pick`: it applies the steps' changes to files, line by line, and does not run
    their commands again. If there are conflicts, pgfs lists them all, changes nothing and exits with 3.

    Examples:
        pgfs replay --step 4-9 --onto try-2
    """
    from pgfs.api.edits import revert_replay
    from pgfs.api.handle import find

    numbers, prefer, workspace = step_output.numbers(given), edits.preferred(ours, theirs), open_workspace()
    if onto is not None:
        workspace = workspace.for_branch(find(workspace.connection, f"{workspace.branch.workspace}/{onto}"))
        click.get_current_context().meta["pgfs.workspace"] = str(workspace.branch)  # for the commands that it suggests
    what = step_output.named(numbers)
    edits.perform(
        lambda: revert_replay.replay(
            workspace, *numbers, prefer=prefer, stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect
        ),
        dry_run,
        as_json,
        lambda _: f"Replayed {what} onto {workspace.branch.name}",
        f"{workspace.branch.name} already has all the changes of {what}.",
    )
