"""What happened on a branch, newest first."""

from datetime import datetime
from functools import partial
from typing import NamedTuple

from pgfs.api.reading import overview
from pgfs.api.reading import timeline as events
from pgfs.api.steps import step_journal, task_journal
from pgfs.console import graph_layout
from pgfs.console.views import Page, branches
from pgfs.console.visit import Visit
from pgfs.errors import UsageError
from pgfs.history.generated import valuable
from pgfs.history.generated.classifier import Generated
from pgfs.model import database_files, paths
from pgfs.model.clock import as_datetime, as_microseconds
from pgfs.model.limits import LAYER
from pgfs.model.tasks import Task
from pgfs.model.timeline import Event

_NAMED_PATHS = 4
_RELATIVES = 8
_MOST_TAKEN = 200
_SYMBOLS = {
    "step": "●", "burst": "≡", "savepoint": "◆", "branch": "↳", "fork": "↳", "rescue": "↳", "init": "○", "merge": "⇥",
    "import": "⇥", "edit": "⇥", "replay": "⇥", "redo": "↷",
}  # fmt: skip


class Section(NamedTuple):
    """The steps of one task, or a run of events that belong to none."""

    task: Task | None
    runs: list[list[Event]]
    """Each is one event, or quiet ones in a row."""


def timeline(visit: Visit) -> Page:
    page = events.timeline(visit.history, _moment(visit.number("before")), visit.text("actor"), era=visit.number("era"))
    history, listed = visit.history, [*page.events, *page.earlier]
    numbers = {event.step.task for event in page.events if event.step and event.step.task}
    tasks = {task.task: task for task in task_journal.listed(history, *numbers)} if numbers else {}
    changed = ((path.rstrip("/"), path.endswith("/")) for event in listed for path in event.work.paths)
    taken = (step for event in listed for step in (event.reverses or event).taken_steps[:_MOST_TAKEN])
    return Page(
        "timeline",
        sections=_sections(page.events, tasks),
        is_empty=len(page.events) <= 1 and not page.older and not visit.text("before"),
        taken=step_journal.by_number(history, taken),
        earlier=page.earlier,
        head=page.head,
        lanes=graph_layout.lanes(page.events),
        graph=branches.graph_around(visit, _RELATIVES),
        older=page.older and as_microseconds(page.older),
        era=page.era,
        summary=_summary(page.events),
        symbols=_SYMBOLS,
        anchor=_anchor,
        touched=partial(_touched, overview.generated(history, page.head)(changed)),
        is_setup=_is_setup,
        deletes=_deletes,
        just_after=lambda moment: as_microseconds(moment) + 1,
    )


def _moment(microseconds: int | None) -> datetime | None:
    try:
        return None if microseconds is None else as_datetime(microseconds)
    except OverflowError:
        raise UsageError("That time is too far ahead.", "start from the timeline") from None


def _anchor(event: Event) -> str:
    return f"step-{event.step.step}" if event.step else f"{event.kind}-{event.first or as_microseconds(event.at)}"


def _sections(listed: list[Event], tasks: dict[int, Task]) -> list[Section]:
    """A task stands where its latest step does, so that agents which work at once do not interleave."""
    sections, by_task = list[Section](), dict[int, Section]()
    for event in listed:
        task = tasks.get(event.step.task or 0) if event.step else None
        if task and task.task not in by_task:
            sections.append(by_task.setdefault(task.task, Section(task, [])))
        elif not task and (not sections or sections[-1].task):
            sections.append(Section(None, []))
        runs = (by_task[task.task] if task else sections[-1]).runs
        if event.is_quiet and runs and runs[-1][-1].is_quiet:
            runs[-1].append(event)
        else:
            runs.append([event])
    return sections


def _summary(listed: list[Event]) -> dict[str, int]:
    steps = [event.step for event in listed if event.step]
    return {
        "steps": len(steps),
        "failed": sum(step.status in ("failed", "refused", "interrupted") for step in steps),
        "risky": sum(step.risk in ("high", "critical") for step in steps),
        "taken_back": sum(event.fate not in ("standing", "brought back") for event in listed),
    }


def _is_setup(event: Event) -> bool:
    """Of a sandbox. No revert takes it back."""
    in_layer = (path.startswith(LAYER) for path in event.work.paths)
    return event.kind == "burst" and event.actor == "pgfs" and all(in_layer)


def _deletes(event: Event) -> bool:
    """Whether it deleted more than the files that it had just made, or than git's own."""
    return any(outcome == "deleted" and "/.git/" not in path for path, outcome in event.work.paths.items())


def _touched(generated: dict[str, Generated], event: Event) -> tuple[list[tuple[str, str | None]], int]:
    """The latest few paths with their fates, and how many more there are.

    A generated directory counts as one. Those, ignored files, logs and databases' side files are named only if
    there is room.
    """
    own: dict[str, str | None] = {}
    others: dict[str, str | None] = {}
    for path, outcome in reversed(event.work.paths.items()):
        fate = None if event.work.is_sample and outcome != "deleted" else outcome  # its start may be unseen
        raw, found = paths.in_tree(path.rstrip("/")), generated.get(path.rstrip("/"))
        if valuable.has_valuable_name(raw):
            found = None
        if found and (found.top != raw or path.endswith("/")):
            others.setdefault(paths.spelled(found.top) + "/", fate if found.top == raw else None)
        elif not (found and found.reason == "temporary"):
            is_noise = found or (paths.looks_like_log(path) and outcome != "deleted") or database_files.main_of(raw)
            (others if is_noise else own)[path] = fate
    kept = [item for item in own.items() if item[1] != "deleted"]
    deleted = [item for item in own.items() if item[1] == "deleted"]
    kept = kept[: max(_NAMED_PATHS - len(deleted), _NAMED_PATHS // 2)]
    named = [*sorted(kept), *sorted(deleted[: _NAMED_PATHS - len(kept)]), *sorted(others.items())][:_NAMED_PATHS]
    return named, len(own) + len(others) - len(named)
