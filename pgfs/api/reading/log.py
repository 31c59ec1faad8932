"""Reads a branch's log: its entries, its deleted files, and a live feed."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar, get_args

from msgspec.structs import replace

from pgfs.api.arguments import checked_limit
from pgfs.api.history import History
from pgfs.api.path_filter import PathFilter
from pgfs.errors import UnavailableError, UsageError
from pgfs.history.search import deleted_files
from pgfs.history.search import log as logs
from pgfs.history.search.log_selection import LogSelection
from pgfs.model import paths
from pgfs.model.history import LogEntry, Removal
from pgfs.model.operations import Kind
from pgfs.model.paths import PathLike
from pgfs.model.refs import Ref

E = TypeVar("E", LogEntry, Removal)

# The feed polls, since NOTIFY would make the commits of all mounts wait for each other.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 0.5
_OUTAGE_SECONDS = 60


def log(
    history: History,
    path: PathLike | None = None,
    *,
    actor: str | None = None,
    since: str | None = None,
    limit: int | None = None,
    until: str | None = None,
    kinds: Sequence[str] = (),
    expand: bool = False,
    exclude: str | Sequence[str] = (),
    ignored: bool = True,
) -> Iterator[LogEntry]:
    """The log, newest first, including operations that were rolled back.

    A path is followed back through renames, and covers everything below it. `since` is exclusive and `until` inclusive.
    An edit is one entry, unless `expand` lists its operations too. `exclude` and `ignored` are as in diff().
    """
    chosen = history.path_filter(() if path is None else path, exclude, ignored)
    wanted, needed = _selection(history, chosen, actor, since, until, kinds, expand), checked_limit(limit)
    chosen.require_known()
    if not chosen.keeps_all:
        return itertools.islice(itertools.chain.from_iterable(_kept(chosen, _pages(history, wanted))), needed)
    if needed is None:
        return history.connection.iterate_pages(logs.entries(history.connection.database, history.branch, wanted))
    return itertools.islice(itertools.chain.from_iterable(_pages(history, replace(wanted, needed=needed))), needed)


def deleted(
    history: History,
    path: PathLike | None = None,
    *,
    actor: str | None = None,
    since: str | None = None,
    limit: int | None = None,
    until: str | None = None,
    kinds: Sequence[str] = (),
    expand: bool = False,
    exclude: str | Sequence[str] = (),
    ignored: bool = True,
) -> Iterator[Removal]:
    """The files that were removed or replaced by a rename, newest first, each with the ref to restore it from.

    A file that was replaced by a save through a temporary file is listed only with `expand`.
    """
    chosen = history.path_filter(() if path is None else path, exclude, ignored)
    wanted = _selection(history, chosen, actor, since, until, kinds, expand)
    chosen.require_known()
    pages = history.connection.iterate(deleted_files.removals(history.connection.database, history.branch, wanted))
    return itertools.islice(itertools.chain.from_iterable(_kept(chosen, pages)), checked_limit(limit))


def follow(
    history: History,
    path: PathLike | None = None,
    *,
    actor: str | None = None,
    since: str | None = None,
    limit: int | None = None,
    kinds: Sequence[str] = (),
    expand: bool = False,
    exclude: str | Sequence[str] = (),
    ignored: bool = True,
) -> Iterator[list[LogEntry]]:
    """Yields lists of new entries, oldest first, without end. While nothing happens, an empty list comes every half
    second.

    It starts after `since`, or with the latest `limit` entries, or else at this call. It survives a database outage of
    up to a minute.
    """
    chosen = history.path_filter(() if path is None else path, exclude, ignored)
    wanted = _selection(history, chosen, actor, since, None, kinds, expand)
    head = _head(history)
    if since is not None and limit is None:
        return _kept(chosen, _feed(history, replace(wanted, oldest_first=True)))
    earlier = itertools.chain.from_iterable(_kept(chosen, _pages(history, replace(wanted, until=head))))
    latest = list(itertools.islice(earlier, checked_limit(limit) or 0))
    feed = _feed(history, replace(wanted, after=head, oldest_first=True))
    return itertools.chain([latest[::-1]], _kept(chosen, feed))


def is_directory(entry: LogEntry | Removal) -> bool:
    """As far as the entry tells: a renamed directory passes for a file."""
    if isinstance(entry, Removal):
        return entry.file_kind == "directory"
    return entry.kind in ("mkdir", "rmdir") or entry.path == "/"


def _kept(chosen: PathFilter, pages: Iterator[list[E]]) -> Iterator[list[E]]:
    def ends(entry: E) -> tuple[str, str | None, bool]:
        return entry.path, entry.old_path if isinstance(entry, LogEntry) else None, is_directory(entry)

    return (chosen.kept(page, ends) for page in pages)


def _feed(history: History, wanted: LogSelection) -> Iterator[list[LogEntry]]:
    pause, answered, shown = _SHORTEST_PAUSE, time.monotonic(), 0
    while True:
        try:
            if (head := _head(history)) > wanted.after:
                for page in _pages(history, replace(wanted, until=head)):
                    # After a failure, the same versions are read again.
                    if fresh := [entry for entry in page if int(entry.version) > shown]:
                        shown = int(fresh[-1].version)
                        yield fresh
                wanted, pause = replace(wanted, after=head), _SHORTEST_PAUSE
            answered = time.monotonic()
        except UnavailableError:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
        yield []
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)


def _head(history: History) -> int:
    return history.connection.call(logs.head(history.connection.database, history.branch))


def _pages(history: History, wanted: LogSelection) -> Iterator[list[LogEntry]]:
    return history.connection.iterate(logs.entries(history.connection.database, history.branch, wanted))


def _selection(
    history: History,
    chosen: PathFilter,
    actor: str | None,
    since: str | None,
    until: str | None,
    kinds: Sequence[str],
    expand: bool,
) -> LogSelection:
    def bound(ref: str) -> int:
        return history.connection.call(logs.bound(history.connection.database, history.branch, Ref.here(ref)))

    kinds = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    for kind in kinds:
        if kind not in get_args(Kind):
            raise UsageError(f'"{kind}" is not a kind of operation.', f"choose from {', '.join(get_args(Kind))}")
    wanted = LogSelection(
        history.tree_path(chosen.given[0]) if chosen.given else "/",
        None if actor is None else paths.storable(actor),
        kinds,
        0 if since is None else bound(since),
        expand=expand,
    )
    return wanted if until is None else replace(wanted, until=bound(until))
