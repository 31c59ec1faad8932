import click

from pgfs.cli import edits, step_output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.edits import Inverses


@click.command(cls=Command)
@click.option("--step", "given", type=values.STEP, multiple=True, metavar="N", help="This step; also 4,7 or 4-9.")
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="All that this actor did.")
@click.option("--since", type=values.REF, help="Of the actor's work, only that after REF.")
@click.option("--until", type=values.REF, help="Of the actor's work, only that up to REF.")
@click.option("--outside-steps", is_flag=True, help="Of the actor's work, only that outside its runs and tool calls.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave these paths alone; written as in .gitignore.")
@edits.late_option
@edits.inverse_options
@edits.side_options
@edits.edit_options
@place_options
def revert(
    given: tuple[str, ...],
    actor: str | None,
    since: str | None,
    until: str | None,
    outside_steps: bool,
    exclude: tuple[str, ...],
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
    """Take back a step or an actor's work, and keep all else.

    It goes by line, so others' later edits to the same file stay. If there are conflicts, it
    lists them all, changes nothing and exits with 3. Inverses that the steps have registered
    are shown and run first.

    Examples:
        pgfs revert --step 42
        pgfs revert --actor bot --since "1h ago" --exclude "*.md"
    """
    from pgfs.api.edits import revert_replay

    numbers, prefer = step_output.numbers(given), edits.preferred(ours, theirs)
    what = f"the work of {actor}" + " outside any step" * outside_steps if actor else step_output.named(numbers)
    edits.perform(
        lambda: revert_replay.revert(
            open_workspace(), *numbers, actor=actor, since=since, until=until, outside_steps=outside_steps,
            exclude=exclude, prefer=prefer, include_late=include_late,
            inverses=inverses, show=edits.showing(yes),
            stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect,
        ),
        dry_run,
        as_json,
        lambda _: f"Reverted {what}",
        f"There is nothing of {what} in the tree to take back.",
    )  # fmt: skip
