from datetime import datetime

import click
import msgspec

from pgfs.cli import output, step_output, values
from pgfs.cli.options import json_option, limit_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.overview import Overview
from pgfs.model.steps import Step

_LISTED_CHANGES = 40


@click.command(cls=Command)
@click.argument("numbers", type=values.STEP, metavar="[STEP...]", nargs=-1)
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Only this actor's steps.")
@limit_option
@click.option(
    "-f",
    "--follow",
    is_flag=True,
    help="Keep printing steps as they begin and end. With --json, print one object per line.",
)
@json_option
@place_options
def steps(numbers: tuple[str, ...], actor: str | None, limit: int | None, follow: bool, as_json: bool) -> None:
    """List the steps (runs and agents' tool calls), oldest first.

    A prompt stands above the first step of its task. With STEP numbers, this shows everything
    that is recorded about those steps.

    Examples:
        pgfs steps -n 20
        pgfs steps 42
    """
    from pgfs.api.reading import overview
    from pgfs.api.steps import step_journal

    if numbers and (follow or actor or limit is not None):
        raise UsageError(
            "Step numbers cannot be combined with --actor, --limit or --follow.",
            "leave out the numbers, or the options",
        )
    wanted, history = step_output.numbers(numbers), open_workspace().history()
    if follow:
        pages = ([s for s in page if actor in (None, s.actor)] for page in step_journal.feed(history))
        return output.feed(pages, as_json, lambda page: (_line(step) for step in page))
    found = step_journal.steps(history, *wanted, actor=actor, limit=limit)
    if as_json:
        output.json(found)
    elif wanted:
        for step in found:
            _describe(step, overview.of_step(history, step), is_last=step is found[-1])
    elif found:
        generated = overview.generated_by_step(history, found)
        rows = (step_output.row(step, generated.get(step.step, 0)) for step in found)
        output.table(rows, step_output.HEADER, step_output.headings(found))
    else:
        output.note(f"{history.branch} has no such steps. A step is a pgfs run, or a tool call of an agent with hooks.")
        output.note(
            f"To list the steps of another branch, even a merged one: pgfs -w {history.branch.workspace}/BRANCH steps"
        )
    return None


def _line(step: Step) -> str:
    return output.safe("  ".join(str(cell) for cell in step_output.row(step)))


def _describe(step: Step, changes: Overview, is_last: bool) -> None:
    from pgfs.cli.diff_output import print_changes

    def text(value: object) -> object:
        if isinstance(value, dict | list):
            return msgspec.json.encode(value).decode()
        return output.moment(value, precise=True) if isinstance(value, datetime) else value

    fields = msgspec.structs.asdict(step).items()
    rows = [(name.replace("_", " "), text(value)) for name, value in fields if value is not None]
    diff = place().command("diff", f"step:{step.step}^", f"step:{step.step}")
    output.table([*rows, ("changes", diff)])
    print_changes(changes, _LISTED_CHANGES, f"{diff} --name-status")
    if not is_last:
        output.line()
