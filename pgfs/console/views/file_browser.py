"""The pages that show the tree at any moment: a directory, a file, its versions and blame, deleted files, a search.

Their time slider has a stop at each recent event, and evenly spaced ones through earlier history.
"""

import heapq
import os
import posixpath
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple, get_args
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from pgfs.api.history import History
from pgfs.api.path_filter import UnknownPathError
from pgfs.api.reading import blame, find, log, timeline
from pgfs.api.steps import step_journal
from pgfs.console import images
from pgfs.console.highlighting import Highlighter
from pgfs.console.listings import SourceListing
from pgfs.console.views import Page
from pgfs.console.visit import Visit
from pgfs.history.search.path_search import PathQuery
from pgfs.history.trees.compared_files import MAX_TEXT_BYTES
from pgfs.model import paths
from pgfs.model.clock import as_microseconds
from pgfs.model.git import similarity
from pgfs.model.history import Entry, LogEntry
from pgfs.model.operations import Kind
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


def _slider(history: History, ref: str, version: int, versions: list[LogEntry]) -> Slider:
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


_TREE_ENTRIES, _ENTRIES, _LINES, _VERSIONS, _REMOVALS, _MATCHES = 200, 1000, 5000, 100, 100, 50
_CLOSING_KINDS = [kind for kind in get_args(Kind) if kind != "write"]


class TreeItem(NamedTuple):
    entry: Entry
    children: "list[TreeItem] | None"
    """None unless it is open."""
    omitted: int = 0


class _Place:
    """The data that all pages about one path share."""

    def __init__(self, visit: Visit) -> None:
        self.visit, self.history, self.path = visit, visit.history, visit.path
        self.ref = visit.text("at") or "now"
        self.version = self.history.version(self.ref)
        self.pinned = spell(self.version)
        self.entry: Entry | None = None
        self.entries: list[Entry] = []
        self.tree, self.omitted = self._below("/")
        self.is_directory = self.path == "/" or bool(self.entry and self.entry.kind == "directory")
        self.page = visit.number("page") or 1

    def _below(self, directory: str) -> tuple[list[TreeItem], int]:
        listed = self.history.ls(self.pinned, os.fsdecode(paths.as_bytes(directory)))
        listed.sort(key=lambda entry: entry.kind != "directory")
        if directory == self.path:
            self.entries = listed
        nodes = []
        for number, entry in enumerate(listed):
            is_on_the_way = f"{self.path}/".startswith(f"{entry.path}/")
            if entry.path == self.path:
                self.entry = entry
            if is_on_the_way and entry.kind == "directory":
                nodes.append(TreeItem(entry, *self._below(entry.path)))
            elif is_on_the_way or number < _TREE_ENTRIES:
                nodes.append(TreeItem(entry, None))
        return nodes, len(listed) - len(nodes)

    def versions(self, until: str | None = None) -> Iterator[LogEntry]:
        try:
            found = log.log(self.history, self.visit.os_path, until=until, kinds=_CLOSING_KINDS)
        except UnknownPathError:
            return iter(())
        return (entry for entry in found if entry.change)

    def shown(self, template: str, **values: object) -> Page:
        own = [] if self.is_directory else [each for each in islice(self.versions(), _VERSIONS) if not each.thinned]
        names = self.path.split("/")[1:] if self.path != "/" else []
        return Page(
            template,
            place=self,
            slider=_slider(self.history, self.ref, self.version, own),
            crumbs=[("/" + "/".join(names[: n + 1]), name) for n, name in enumerate(names)],
            **values,
        )

    def part(self, count: int, size: int) -> tuple[range, int]:
        """This page's share of so many, and the number of pages."""
        pages = max(1, -(-count // size))
        self.page = min(self.page, pages)
        return range((self.page - 1) * size, min(self.page * size, count)), pages

    def content(self) -> bytes:
        """Of a file that is too large to show, only a beginning."""
        pieces = self.history.cat(self.pinned, self.visit.os_path)
        return next(pieces) if self.entry and self.entry.size > MAX_TEXT_BYTES else b"".join(pieces)


def browse(visit: Visit) -> Page:
    place = _Place(visit)
    if place.is_directory:
        numbers, pages = place.part(len(place.entries), _ENTRIES)
        return place.shown("directory", entries=[place.entries[n] for n in numbers], pages=pages)
    if not place.entry or place.entry.kind != "file":
        return place.shown("file", listing=None, is_image=False)
    content = place.content()
    is_image = bool(images.media_type(place.path, content))
    if len(content) < place.entry.size or similarity.is_binary(content):
        return place.shown("file", listing=None, is_image=is_image)
    listing = SourceListing(place.path, content, Highlighter())
    numbers, pages = place.part(len(listing.lines), _LINES)
    return place.shown("file", listing=listing, is_image=is_image, numbers=numbers, pages=pages)


def versions(visit: Visit) -> Page:
    place = _Place(visit)
    found = list(islice(place.versions(visit.text("until")), _VERSIONS + 1))
    older = found[_VERSIONS] if len(found) > _VERSIONS else None
    steps = step_journal.by_number(place.history, (entry.step for entry in found))
    return place.shown("versions", versions=found[:_VERSIONS], older=older, replaced=_replaced(found), steps=steps)


def _replaced(found: list[LogEntry]) -> dict[str, dict[str, str]]:
    """For each version, how to ask for its diff. A move shows only in a comparison that takes in both paths."""
    return {
        entry.version: {"from_": spell(earlier.version), "path" if earlier.path == entry.path else "only": entry.path}
        for entry, earlier in pairwise(found)
        if not (entry.thinned or earlier.thinned)
    }


def blamed(visit: Visit) -> Page:
    place = _Place(visit)
    if not place.entry or place.entry.kind != "file":
        return place.shown("file", listing=None, is_image=False)
    lines = blame.blame(place.history, visit.os_path, place.pinned)
    numbers, pages = place.part(len(lines), _LINES)
    runs = groupby((lines[n] for n in numbers), lambda line: (line.step or line.version, line.actor, line.older))
    listing = SourceListing(place.path, place.content(), Highlighter())
    steps = step_journal.by_number(place.history, (lines[n].step for n in numbers))
    return place.shown("blame", listing=listing, runs=[list(run) for _, run in runs], pages=pages, steps=steps)


def deleted(visit: Visit) -> Page:
    place = _Place(visit)
    found = find.deleted(place.history, _query(visit, place.page * _REMOVALS))
    return place.shown("deleted", found=found, rows=found.rows[(place.page - 1) * _REMOVALS :])


def search(visit: Visit) -> Page:
    visit.needed("q")
    query = _query(visit, _MATCHES)
    return Page("search", present=find.present(visit.history, "now", query), deleted=find.deleted(visit.history, query))


def _query(visit: Visit, most: int) -> PathQuery:
    return PathQuery(visit.path, visit.text("q") or "", most, visit.flag("temporary"))


def raw(visit: Visit) -> Response:
    """Serves a file's bytes as a download. A page may embed an image, but stored content is never opened as a page."""
    history = visit.history
    ref = spell(history.version(visit.text("at") or "now"))
    pieces = history.cat(ref, visit.os_path)
    (entry,) = history.ls(ref, visit.os_path)
    first = next(pieces, b"")
    return StreamingResponse(
        chain([first], pieces),
        media_type=images.media_type(visit.path, first) or "application/octet-stream",
        headers={
            "Content-Length": str(entry.size),  # so a download that breaks off is known to be short
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(visit.path), safe='')}",
            "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:",
        },
    )
