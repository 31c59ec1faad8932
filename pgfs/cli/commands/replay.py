import click

from pgfs.cli import edits, step_output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.option(
    "--step", "given", type=values.STEP, multiple=True, required=True, metavar="N", help="This step; also 4,7 or 4-9."
)
@click.option("--onto", type=values.BRANCH, help="By default this one.")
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
    """Make the changes of chosen steps on another branch.

    It takes their changes to files, by line, and runs nothing again. If there are conflicts,
    it lists them all, changes nothing and exits with 3.

    Examples:
        pgfs replay --step 4-9 --onto try-2
    """
    from pgfs.api.edits import revert_replay
    from pgfs.api.handle import find

    numbers, prefer, workspace = step_output.numbers(given), edits.preferred(ours, theirs), open_workspace()
    if onto is not None:
        workspace = workspace.on(find(workspace.connection, f"{workspace.branch.workspace}/{onto}"))
        click.get_current_context().meta["pgfs.workspace"] = str(workspace.branch)  # for the commands that it suggests
    what = step_output.named(numbers)
    edits.perform(
        lambda: revert_replay.replay(
            workspace, *numbers, prefer=prefer, stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect
        ),
        dry_run,
        as_json,
        lambda _: f"Replayed {what} onto {workspace.branch.name}",
        f"{workspace.branch.name} has all that {what} changed.",
    )
