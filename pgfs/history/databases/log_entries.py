"""Shows a database in the log as one thing, not as its files."""

from msgspec.structs import replace

from pgfs.model import databases, paths
from pgfs.model.databases import DEFINITION, SERVER_ACTOR
from pgfs.model.history import LogEntry


class DatabaseEntries:
    """Makes one entry of a client's writes in a row. A savepoint on housekeeping moves to the entry before that."""

    def __init__(self, is_newest_first: bool) -> None:
        self._is_newest_first = is_newest_first
        self._savepoints: list[str] = []
        self._last: object = None

    def of(self, page: list[LogEntry]) -> list[LogEntry]:
        shown = []
        for entry in page:
            if name := databases.name_in(paths.in_tree(entry.path)):
                is_definition = entry.path == f"{databases.directory_of(name)}/{DEFINITION}"
                if not is_definition and (entry.actor == SERVER_ACTOR or entry.process == "pgfs"):
                    self._savepoints += entry.savepoints * self._is_newest_first
                    continue
                change = entry.change if is_definition else "modified"
                entry = replace(entry, path=databases.directory_of(name), size=None, change=change, databases=[name])
            if self._savepoints:
                entry, self._savepoints = replace(entry, savepoints=entry.savepoints + self._savepoints), []
            work = name and (name, entry.kind, entry.actor, entry.step, entry.in_effect, entry.branch)
            if not work or work != self._last or entry.savepoints:
                shown.append(entry)
            self._last = work
        return shown
