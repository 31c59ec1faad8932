from collections.abc import Iterator
from datetime import datetime

import click
import msgspec

from pgfs.cli import output, step_output, values
from pgfs.cli.options import json_option, limit_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.overview import Overview
from pgfs.model.steps import Read, Step

_LISTED_CHANGES, _LISTED_SECRETS = 40, 5


@click.command(cls=Command)
@click.argument("numbers", type=values.STEP, metavar="[STEP...]", nargs=-1)
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Only this actor's steps.")
@click.option("--reads", is_flag=True, help="List the files that the given steps opened for reading.")
@limit_option
@click.option(
    "-f",
    "--follow",
    is_flag=True,
    help="Keep printing steps as they begin and end. With --json, print one object per line.",
)
@json_option
@place_options
def steps(
    numbers: tuple[str, ...], actor: str | None, reads: bool, limit: int | None, follow: bool, as_json: bool
) -> None:
    """List the steps (runs and agents' tool calls), oldest first.

    A prompt stands above the first step of its task. With STEP numbers, this shows everything
    that is recorded about those steps.

    Examples:
        pgfs steps -n 20
        pgfs steps 42
        pgfs steps 42 --reads
    """
    from pgfs.api.reading import overview
    from pgfs.api.steps import step_journal

    if reads and not numbers:
        raise UsageError("--reads needs the number of a step.", "pgfs steps lists them; then run pgfs steps N --reads")
    if numbers and (follow or actor or limit is not None):
        raise UsageError(
            "Step numbers cannot be combined with --actor, --limit or --follow.",
            "leave out the numbers, or the options",
        )
    wanted, history = step_output.numbers(numbers), open_workspace().history()
    if reads:
        return _list_reads(step_journal.reads(history, *wanted), wanted, as_json)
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


def _list_reads(found: Iterator[Read], wanted: list[int], as_json: bool) -> None:
    """For one step it prints only the paths, so that the list can go to another program."""
    if as_json:
        return output.json_array(found)
    listed, secrets = set[str](), list[str]()
    for read in found:
        if len(wanted) > 1:
            output.say(f"{read.step}  {read.path[1:]}")
        elif read.path not in listed:  # a step inside it may have read the file too
            output.say(read.path[1:])
        secrets += [read.path[1:]] * (read.secret and read.path not in listed)
        listed.add(read.path)
    if not listed:
        output.note(f"{step_output.named(wanted).capitalize()} opened no file of the tree for reading.")
    elif secrets:
        more = f" and {len(secrets) - _LISTED_SECRETS:,} more" * (len(secrets) > _LISTED_SECRETS)
        output.note(f"These may hold secrets: {', '.join(secrets[:_LISTED_SECRETS])}{more}")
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
    rows = [
        (name.replace("_", " "), text(value)) for name, value in fields if value is not None and name != "databases"
    ]
    diff = place().command("diff", f"step:{step.step}^", f"step:{step.step}")
    output.table([*rows, ("reads", place().command("steps", str(step.step), "--reads")), ("changes", diff)])
    print_changes(changes, _LISTED_CHANGES, f"{diff} --name-status")
    if not is_last:
        output.line()
