"""Parses step numbers from the command line, and formats steps as table rows."""

import re
from collections.abc import Iterable, Sequence

from pgfs.cli import output
from pgfs.errors import UsageError
from pgfs.model.databases import described
from pgfs.model.steps import Step
from pgfs.util.text import shortened

HEADER = ("STEP", "TASK", "STARTED", "ACTOR", "STATUS", "RISK", "FILES", "TOOL", "WHAT")

_MOST = 100_000


def numbers(given: Iterable[str]) -> list[int]:
    """From words such as 4, step:4, 4,7 and 4-9."""
    found: list[int] = []
    for word in (word for words in given for word in words.split(",")):
        match = re.fullmatch(r"(?:step:)?([0-9]{1,18})(?:-([0-9]{1,18}))?", word.strip())
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < _MOST:
            raise UsageError(f'"{word}" is not a step, or a range of at most {_MOST:,}.', "write 4, 4,7 or 4-9")
        found += range(int(match[1]), int(match[2] or match[1]) + 1)
    return found


def named(steps: Sequence[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else output.count(len(steps), "step")


def headings(steps: Sequence[Step]) -> list[str | None]:
    """For each step, the prompt of its task if no earlier step in the list has that task."""
    firsts = {step.task: step for step in reversed(steps) if step.prompt}
    return [
        f"task {step.task}: {shortened(step.prompt or '')}" if firsts.get(step.task) is step else None for step in steps
    ]


def row(step: Step, generated: int = 0) -> tuple[object, ...]:
    status = f"{step.status} ({step.exit_status})" if step.exit_status else step.status
    started = output.moment(step.started_at)
    files = "thinned" if step.files is None else str(step.files - generated)
    files += f" (+{generated:,} generated)" * bool(generated)
    files += "".join(f", {described(name)}" for name in step.databases)
    return step.step, step.task, started, step.actor, status, step.risk, files, step.tool, shortened(step.subject)
