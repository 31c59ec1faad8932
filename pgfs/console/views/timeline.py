"""What happened on a branch, newest first."""

from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from pgfs.api.reading import timeline as events
from pgfs.console import folding, graph_layout
from pgfs.console.views import Page, branches
from pgfs.console.visit import Visit
from pgfs.errors import UsageError
from pgfs.model import database_files, paths
from pgfs.model.clock import as_datetime, as_microseconds
from pgfs.model.limits import LAYER
from pgfs.model.timeline import Event

_NAMED_PATHS = 4
_RELATIVES = 8
_SYMBOLS = {
    "step": "●", "burst": "≡", "savepoint": "◆", "branch": "↳", "fork": "↳", "rescue": "↳", "init": "○", "merge": "⇥",
    "import": "⇥", "replay": "⇥", "redo": "↷",
}  # fmt: skip


class EventGroup(NamedTuple):
    """One event, or quiet ones in a row."""

    events: list[Event]
    is_folded: bool
    prompt: str | None
    """Where it differs from that of the group above."""


def timeline(visit: Visit) -> Page:
    page = events.timeline(visit.history, _moment(visit.number("before")), visit.text("actor"), era=visit.number("era"))
    return Page(
        "timeline",
        groups=_grouped(page.events),
        earlier=page.earlier,
        head=page.head,
        lanes=graph_layout.lanes(page.events),
        graph=branches.graph_around(visit, _RELATIVES),
        older=page.older and as_microseconds(page.older),
        era=page.era,
        summary=_summary(page.events),
        symbols=_SYMBOLS,
        anchor=_anchor,
        touched=_touched,
        is_setup=_is_setup,
        just_after=lambda moment: as_microseconds(moment) + 1,
    )


def _moment(microseconds: int | None) -> datetime | None:
    try:
        return None if microseconds is None else as_datetime(microseconds)
    except OverflowError:
        raise UsageError("That time is too far ahead.", "start from the timeline") from None


def _anchor(event: Event) -> str:
    return f"step-{event.step.step}" if event.step else f"{event.kind}-{event.first or as_microseconds(event.at)}"


def _grouped(listed: list[Event]) -> list[EventGroup]:
    groups, last_prompts = list[EventGroup](), dict[str | None, str]()
    for (is_quiet, _), run in groupby(listed, lambda event: (event.is_quiet, event.step and event.step.prompt)):
        members = list(run)
        for some in [members] if is_quiet else [[event] for event in members]:
            first = some[0]
            prompt = first.step.prompt if first.step and first.step.prompt != last_prompts.get(first.actor) else None
            if prompt:
                last_prompts[first.actor] = prompt
            elif is_quiet and groups and groups[-1].is_folded:
                groups[-1].events.extend(some)
                continue
            groups.append(EventGroup(some, is_quiet, prompt))
    return groups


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


def _touched(event: Event) -> tuple[list[tuple[str, str | None]], int]:
    """The latest few paths with their fates, and how many more there are.

    A generated directory counts as one. Those, logs and databases' side files are named only if there is room.
    """
    own: dict[str, str | None] = {}
    others: dict[str, str | None] = {}
    for path, outcome in reversed(event.work.paths.items()):
        fate = None if event.work.is_sample and outcome != "deleted" else outcome  # its start may be unseen
        if directory := folding.generated_directory(path.rstrip("/") + "/"):
            others.setdefault(directory + "/", fate if path == directory + "/" else None)
        else:
            is_noise = (paths.looks_like_log(path) and outcome != "deleted") or database_files.main_of(
                paths.in_tree(path)
            )
            (others if is_noise else own)[path] = fate
    kept = [item for item in own.items() if item[1] != "deleted"]
    deleted = [item for item in own.items() if item[1] == "deleted"]
    kept = kept[: max(_NAMED_PATHS - len(deleted), _NAMED_PATHS // 2)]
    named = [*sorted(kept), *sorted(deleted[: _NAMED_PATHS - len(kept)]), *sorted(others.items())][:_NAMED_PATHS]
    return named, len(own) + len(others) - len(named)
