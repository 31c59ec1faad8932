"""Lists the transactions that changed a database in a stretch of the log, and who most likely made each.

The database's own write-ahead log says what was committed, and when. pgfs's log says who wrote that part of it.
"""

from bisect import bisect_left
from collections.abc import AsyncGenerator
from contextlib import aclosing
from operator import attrgetter
from typing import NamedTuple

from pgfs.errors import DamageError, LockedError, ThinnedError
from pgfs.history.edits.work_choice import IS_CHOSEN, IS_LATE, WorkChoice
from pgfs.model import databases, wal
from pgfs.model.databases import DATA, SERVER_ACTOR
from pgfs.model.operations import Attributes
from pgfs.model.wal import Commit, WalReader
from pgfs.store.content.file_content import FileContent, has_lost
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

_WRITES_AT_ONCE = 2000
_NAME_BYTES = 24
_NOBODY = WorkChoice()


class Write(NamedTuple):
    """An operation on a database."""

    version: int
    at: int
    actor: str | None
    step: int | None
    is_chosen: bool
    is_late: bool


class Change(NamedTuple):
    write: Write
    """The operation that stored it."""
    at: int
    is_writers: bool
    """False if the writer may have stored it for another client, as the server does for an asynchronous commit."""
    start: int
    """The first of the writer's operations that led up to it."""


def wal_of(name: str) -> str:
    return f"{databases.directory_of(name)}/{DATA}/{wal.DIRECTORY}/"


class Commits:
    """Those after the version `before`, up to `last` of the same segment. No edit in between may touch the database."""

    def __init__(
        self, database: Database, workspace: int, name: str, before: int, last: int, choice: WorkChoice = _NOBODY
    ) -> None:
        self._database, self._workspace, self._name, self._choice = database, workspace, name, choice
        self._before, self._last = before, last
        self._trees, self._bodies = Trees(database, workspace), FileContent(database, workspace)
        self._writes: list[Write] = []
        self._has_all_writes = False

    async def changes(self) -> AsyncGenerator[Change, None]:
        """Oldest first. It reads only as far as the caller goes."""
        if not await self._more_writes():
            return
        shared: list[Commit] = []
        index = passed = 0
        try:
            async with aclosing(self._commits()) as commits:
                async for commit in commits:
                    while self._writes[-1].at < commit.at and await self._more_writes():
                        pass
                    first = min(bisect_left(self._writes, commit.at, key=attrgetter("at")), len(self._writes) - 1)
                    if first > index and shared:
                        for change in self._stored_by(passed, index, shared):
                            yield change
                        passed, shared = index + 1 if any(each.is_change for each in shared) else passed, []
                    index = max(index, first)
                    shared.append(commit)
        except (ThinnedError, LockedError, DamageError):  # then any write may have held a commit
            while await self._more_writes():
                pass
            for write in self._writes[passed:]:
                yield Change(write, write.at, write.actor != SERVER_ACTOR, write.version)
        else:
            for change in self._stored_by(passed, index, shared):
                yield change

    def _stored_by(self, passed: int, index: int, commits: list[Commit]) -> list[Change]:
        write = self._writes[index]
        start = next(w.version for w in self._writes[passed : index + 1] if (w.actor, w.step) == write[2:4])
        is_writers = write.actor != SERVER_ACTOR and len(commits) == 1 and commits[0].is_alone
        return [Change(write, commit.at, is_writers, start) for commit in commits if commit.is_change]

    async def _more_writes(self) -> bool:
        if self._has_all_writes:
            return False
        rows = await self._database.fetch(
            f"""
            select version, (extract(epoch from at) * 1000000)::bigint, actor, step, {IS_CHOSEN},
                   {IS_CHOSEN} and {IS_LATE}
            from pgfs_data.log_forwards($1, $2, $10) o where kind = 'write' and path ^@ $11 limit {_WRITES_AT_ONCE}
            """,
            self._workspace, (self._writes[-1].version if self._writes else self._before) + 1,
            *self._choice.arguments, self._last, wal_of(self._name),
        )  # fmt: skip
        self._writes += [Write(*row) for row in rows]
        self._has_all_writes = len(rows) < _WRITES_AT_ONCE
        return bool(rows)

    async def _commits(self) -> AsyncGenerator[Commit, None]:
        directory, view = wal_of(self._name), await self._trees.view(self._before)
        control = await self._read(f"{databases.directory_of(self._name)}/{DATA}/{wal.CONTROL_FILE}", self._before)
        top = await self._trees.find(view, directory.rstrip("/"))
        if not (control and top):
            raise ThinnedError(f"gc has thinned database {self._name}.", "pgfs savepoints")
        files = await self._trees.listing(view, top)
        reader = WalReader(control, max(a.size for name, _, a in files if len(name) == _NAME_BYTES))
        removals = await self._database.fetch(
            "select coalesce(old_path, path), version - 1 from pgfs_data.log_in($1, $2)"
            " where change in ('deleted', 'moved') and path ^@ $3",
            self._workspace, ((self._before + 1, self._last),), directory,
        )  # fmt: skip
        last_seen = {row[0]: row[1] for row in removals}
        for version in (self._before, self._last):
            reader.rewind()
            done = None
            while (path := directory + reader.wanted()) != done:
                segment = await self._read(path, min(version, last_seen.get(path, version)))
                for commit in reader.read(segment):
                    if version == self._last:
                        yield commit
                done = path

    async def _read(self, path: str, version: int) -> bytes:
        view = await self._trees.view(version)
        found: tuple[int, Attributes] | None = (await self._trees.find_all(view, [path.encode()])).get(path.encode())
        if not found:
            return b""
        (body,) = await self._bodies.load(view, [found])
        if has_lost(body):
            raise ThinnedError(f"gc has thinned database {self._name}.", "pgfs savepoints")
        return (await self._bodies.read([(body, found[1].size)]))[0]
