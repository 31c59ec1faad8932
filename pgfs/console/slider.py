"""The stops of the time slider: one at each recent event, and evenly spaced ones through earlier history."""

import heapq
from datetime import datetime
from typing import NamedTuple

from pgfs.api.history import History
from pgfs.api.reading import timeline
from pgfs.model.clock import as_microseconds
from pgfs.model.history import LogEntry
from pgfs.model.timeline import Event
from pgfs.model.versions import spell
from pgfs.util import text

_EVENTS, _EARLIER_STOPS = 100, 40
_LONGEST_LABEL = 80


class Stop(NamedTuple):
    at: datetime
    ref: str
    label: str


class Slider(NamedTuple):
    stops: list[Stop]
    """Oldest first."""
    position: int


def slider(history: History, ref: str, version: int, versions: list[LogEntry]) -> Slider:
    """`version` is what `ref` resolves to. The slider also stops there, and at each of `versions`."""
    page = timeline.timeline(history, size=_EVENTS)
    version = page.head if ref == "now" else version  # a program may have written since it was looked up
    moments = timeline.moments(history, [version, page.head, *(event.after for event in page.events if event.after)])
    stops = {
        event.after: Stop(moments[event.after], spell(event.after), _label(event))
        for event in sorted(page.events, key=lambda event: event.kind == "savepoint")  # a name says most, so it wins
        if event.after in moments and event.kind != "branch" and not event.is_quiet
    }
    for entry in versions:
        label = f"{entry.change} by {entry.actor or 'someone'}"
        stops.setdefault(int(entry.version), Stop(entry.at, spell(entry.version), label))
    stops.setdefault(version, Stop(moments[version], spell(version), ref))
    stops[page.head] = Stop(moments[page.head], "now", "now")
    span = max(page.older or page.began_at, page.began_at) - page.began_at
    earlier = [page.began_at + span * n / _EARLIER_STOPS for n in range(_EARLIER_STOPS * bool(span))]
    # Where the clock was set back, only versions give the order.
    evenly, marked = (Stop(at, _instant(at), "") for at in earlier), (stops[each] for each in sorted(stops))
    listed = list(heapq.merge(marked, evenly, key=lambda stop: stop.at))
    return Slider(listed, listed.index(stops[version]))


def _instant(at: datetime) -> str:
    return "@{}.{:06}".format(*divmod(as_microseconds(at), 1_000_000))


def _label(event: Event) -> str:
    if event.step:
        label = f"after step {event.step.step}: {event.step.subject or event.step.tool}"
    elif event.kind == "savepoint":
        label = f"savepoint {event.name}"
    else:
        label = f"after {'work' if event.kind == 'burst' else f'the {event.kind}'} by {event.actor or 'someone'}"
    return text.safe(" ".join(label.split())[:_LONGEST_LABEL])
