import click

from pgfs.cli import database_output, output, step_output, values
from pgfs.cli.options import json_option, limit_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.overview import Overview
from pgfs.model.tasks import Task
from pgfs.util.text import shortened

_LISTED_TASKS, _LISTED_PATHS = 20, 40


@click.command(cls=Command)
@click.argument("numbers", type=values.TASK, metavar="[TASK...]", nargs=-1)
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Only this actor's tasks.")
@limit_option
@json_option
@place_options
def tasks(numbers: tuple[str, ...], actor: str | None, limit: int | None, as_json: bool) -> None:
    """List the tasks (prompts and runs) and what each changed.

    A task is one prompt of an agent with all its steps, or one `pgfs run` that is in no other step. The table has
    the latest 20, oldest first. With TASK numbers, or `last`, this shows those tasks with their steps and files.

    Examples:
        pgfs tasks
        pgfs tasks last
    """
    from pgfs.api.reading import task_summaries
    from pgfs.api.steps import step_journal

    if numbers and (actor or limit is not None):
        raise UsageError(
            "Task numbers cannot be combined with --actor or --limit.", "leave out the numbers, or the options"
        )
    history, is_cut = open_workspace().history(), limit is None and not (as_json or numbers)
    found = task_summaries.tasks(history, *numbers, actor=actor, limit=_LISTED_TASKS + 1 if is_cut else limit)
    if as_json:
        output.json(found)
    elif numbers:
        for task in found:
            _describe(task)
            output.table(map(step_output.row, step_journal.steps(history, *task.steps)), step_output.HEADER)
            if task is not found[-1]:
                output.line()
    elif found:
        header = ("TASK", "STARTED", "ACTOR", "STEPS", "PROMPT", "CHANGES")
        output.table(map(_row, found[-_LISTED_TASKS:] if is_cut else found), header)
        if skipped := [task.task for task in found if any(each.error for each in task.databases)]:
            output.note(f"Where a database was not compared, name the task: pgfs tasks {skipped[-1]}")
        if is_cut and len(found) > _LISTED_TASKS:
            output.note(f"These are the latest {_LISTED_TASKS}. --limit lists more.")
    else:
        output.note(f"{history.branch} has no such tasks. A task is a pgfs run, or a prompt of an agent with hooks.")


def _row(task: Task) -> tuple[object, ...]:
    fate = f"({task.fate}) " * (task.fate != "standing")
    title = shortened(task.title)
    return task.task, output.moment(task.started_at), task.actor, len(task.steps), title, fate + task.summary


def _describe(task: Task) -> None:
    from pgfs.cli.diff_output import print_changes

    diff = place().command("diff", "--task", str(task.task))
    rows = [
        ("task", task.task), ("prompt", task.prompt), ("command", task.command), ("actor", task.actor),
        ("branch", task.branch), ("started", output.moment(task.started_at)),
        ("ended", task.ended_at and output.moment(task.ended_at)), ("fate", task.fate), ("changes", diff),
    ]  # fmt: skip
    output.table(row for row in rows if row[1] is not None)
    output.line()
    if task.changes:
        print_changes(Overview(task.changes), _LISTED_PATHS, diff + " --name-status")
    for line in task.folded:
        output.line(output.safe(line))
    database_output.print_summaries(task.databases)
    if task.changes or task.folded or task.databases:
        output.line()
