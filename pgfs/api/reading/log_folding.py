"""Folds the operations on generated files in a log, for people and for models."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from pgfs.api.history import History
from pgfs.api.reading import overview
from pgfs.api.reading.log import is_directory
from pgfs.history.generated import valuable
from pgfs.history.generated.classifier import Generated
from pgfs.history.git import events
from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.history import LogEntry, Removal
from pgfs.model.overview import Folded, summary_of
from pgfs.model.versions import View, segment_of
from pgfs.store.trees import Trees
from pgfs.util.text import count, listed

E = TypeVar("E", LogEntry, Removal)

_BATCH = 200
_LONGEST_RUN = 10_000
"""So that no line has to wait for more of the log than this."""
_CHANGES = {"created": "added", "deleted": "deleted"}


def fold(history: History, entries: Iterable[E], opened: str | None = None) -> Iterator[E | Folded[E]]:
    """Takes and gives entries newest first. A generated directory stays open if the path `opened` is in it."""
    run: list[tuple[E, Generated]] = []
    for entry, found in _classified(history, entries, opened):
        if run and (not found or len(run) == _LONGEST_RUN or not _continues(run[-1][0], entry)):
            yield from _folded(history, run)
            run = []
        if found:
            run.append((entry, found))
        else:
            yield entry
    yield from _folded(history, run)


def _classified(history: History, entries: Iterable[E], opened: str | None) -> Iterator[tuple[E, Generated | None]]:
    classify, rest = overview.generated(history, history.version("now")), iter(entries)
    named = set(paths.upwards(paths.in_tree(opened or "/")))
    while batch := list(islice(rest, _BATCH)):
        found = classify({(path, is_directory(entry)) for entry in batch for path in _paths(entry)})
        for entry in batch:
            ends = [found.get(path) for path in _paths(entry)]
            yield entry, ends[0] if ends and all(each and each.top not in named for each in ends) else None


def _paths(entry: E) -> list[str]:
    """An edit or a rollback is a line of its own, whatever it changed."""
    if isinstance(entry, Removal):
        return [entry.path]
    is_edit = entry.changes is not None or entry.target or entry.via or entry.databases
    return [] if is_edit else [path for path in (entry.path, entry.old_path) if path]


def _continues(newer: E, older: E) -> bool:
    def work(entry: E) -> object:
        step = entry.step if isinstance(entry, LogEntry) else None
        return entry.actor, step, entry.in_effect, segment_of(int(entry.version))

    return work(newer) == work(older) and not (isinstance(older, LogEntry) and older.savepoints)


def _folded(history: History, run: list[tuple[E, Generated]]) -> list[E | Folded[E]]:
    kept, lines = _valuable(history, run), list[E | Folded[E]]()
    groups: dict[tuple[bytes, str], list[E]] = {}
    for entry, (reason, top) in run:
        if entry.path in kept:
            key = paths.in_tree(entry.path), "valuable"
        elif top == paths.in_tree(entry.path) and not is_directory(entry):
            key = paths.split(top)[0], "loose"
        else:
            key = top, reason
        groups.setdefault(key, []).append(entry)
    for (directory, kind), own in groups.items():
        if kind == "valuable" or (len(own) == 1 and kind != "repository"):
            lines += own
        else:
            lines.append(Folded(own, paths.spelled(directory), _summary(history, kind, own)))
    return sorted(lines, key=lambda line: -int((line.entries[0] if isinstance(line, Folded) else line).version))


def _valuable(history: History, run: Sequence[tuple[E, Generated]]) -> set[str]:
    """The paths of the .env files and databases, except those that arrive in a generated directory."""
    made = {entry.path for entry, _ in run if isinstance(entry, LogEntry) and entry.kind == "create"}
    candidates = {
        path: entry
        for entry, (reason, top) in run
        if reason == "ignored"
        and not is_directory(entry)
        and ((path := paths.in_tree(entry.path)) == top or entry.path not in made)
    }
    found = {path for path in candidates if valuable.has_valuable_name(path)}
    if rest := [path for path, entry in candidates.items() if path not in found and entry.path not in made]:
        database, workspace = history.connection.database, history.branch.workspace_id
        view = _view(history, _before(run[-1][0]))
        found.update(history.connection.call(valuable.databases(database, workspace, view, rest)))
    return set(map(paths.spelled, found))


def _summary(history: History, kind: str, entries: list[E]) -> str:
    names = list(dict.fromkeys(entry.path for entry in entries))
    done = [entry for entry in reversed(entries) if isinstance(entry, LogEntry) and entry.change]
    if kind == "repository" and done:
        changes = {
            entry.path: Difference(entry.path, _CHANGES.get(entry.change or "", "modified"), "file") for entry in done
        }
        views = _view(history, _before(entries[-1])), _view(history, int(entries[0].version))
        database, workspace = history.connection.database, history.branch.workspace_id
        for found in history.connection.call(events.between(database, workspace, list(changes.values()), *views)):
            return summary_of(found)
    amount = count(len(names), "path")
    if kind == "loose":
        amount = listed([name.rpartition("/")[2] for name in names], 3)
    if isinstance(entries[0], Removal):
        return f"{amount} deleted"
    return f"{count(len(entries), 'operation')} on {amount}"


def _before(entry: E) -> int:
    return int(entry.ref.removeprefix("v")) if isinstance(entry, Removal) else int(entry.version) - 1


def _view(history: History, version: int) -> View:
    return history.connection.call(Trees(history.connection.database, history.branch.workspace_id).view(version))
