import click

from pgfs.cli import edits, output, step_output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.edits import Inverses
from pgfs.util.text import shortened


@click.command(cls=Command)
@click.option(
    "--step",
    "given",
    type=values.STEP,
    multiple=True,
    metavar="N",
    help="The steps to revert: a number, a list (4,7) or a range (4-9).",
)
@click.option("--task", type=values.TASK, metavar="N", help="Revert all the steps of this task. N may be `last`.")
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Revert everything that this actor did.")
@click.option("--since", type=values.REF, help="With --actor, revert only the changes after REF.")
@click.option("--until", type=values.REF, help="With --actor, revert only the changes up to REF.")
@click.option("--outside-steps", is_flag=True, help="With --actor, revert only the changes that belong to no step.")
@click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help="Do not revert paths that match GLOB, which is written as in .gitignore.",
)
@edits.late_option
@edits.inverse_options
@edits.side_options
@edits.edit_options
@place_options
def revert(
    given: tuple[str, ...],
    task: str | None,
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
    """Take back a task, a step or an actor's work, and keep the rest.

    Use this when a prompt, a tool call or an agent did damage, and other work must stay. `pgfs tasks` and
    `pgfs steps` give the numbers. To return to an earlier moment instead, use `pgfs rollback` for the whole
    tree or `pgfs restore` for some paths. To take back a pgfs command such as a merge, use `pgfs undo`.

    A revert works line by line, so other changes to the same file stay. If there are conflicts, pgfs lists
    them all, changes nothing and exits with 3. If a step has an inverse, which is a command that undoes its
    effect outside the tree, pgfs shows and runs that first.

    Examples:
        pgfs revert --task 3
        pgfs revert --step 42
        pgfs revert --actor bot --since "1h ago" --exclude "*.md"
    """
    from pgfs.agents import vendors
    from pgfs.api.edits import revert_replay
    from pgfs.api.steps import task_journal

    numbers, prefer = step_output.numbers(given), edits.preferred(ours, theirs)
    what = f"the work of {actor}" + " outside any step" * outside_steps if actor else step_output.named(numbers)
    workspace = open_workspace()
    chosen = None if task is None else task_journal.listed(workspace.history(), task)[0]
    if chosen:
        what = f"task {chosen.task} ({shortened(chosen.title)})"
    edit = edits.perform(
        lambda: revert_replay.revert(
            workspace, *numbers, task=chosen.task if chosen else None,
            actor=actor, since=since, until=until, outside_steps=outside_steps,
            exclude=exclude, prefer=prefer, include_late=include_late,
            inverses=inverses, show=edits.showing(yes),
            stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect,
        ),
        dry_run,
        as_json,
        lambda _: f"Reverted {what}",
        f"There is nothing to revert: the tree holds no changes from {what}.",
    )  # fmt: skip
    if chosen and edit.version and (way := vendors.way_back(chosen.agent, chosen.session)):
        output.note(f"The agent is told at its next prompt or tool call. To rewind its conversation instead: {way[0]}")
        output.note(f"There, {way[1]}. That drops the later prompts too.")
