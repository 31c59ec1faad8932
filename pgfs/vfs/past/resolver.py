"""Says which version a name in .pgfs/at or .pgfs/savepoints means at this moment."""

import errno
from collections.abc import Awaitable, Callable

from pgfs.errors import PgfsError
from pgfs.history import refs, savepoints
from pgfs.model.refs import Ref
from pgfs.model.reports import Branch
from pgfs.model.versions import segment_of
from pgfs.store.database import REFUSALS, Database
from pgfs.vfs.known import Place
from pgfs.vfs.past.source import Source
from pgfs.vfs.past.trees import SAVEPOINTS, without_slot
from pgfs.vfs.queue import Queue
from pgfs.vfs.waiting import Gate, refusal

DrainOther = Callable[[int], Awaitable[None]]
"""Commits the queue of the branch with this id, if it is mounted on this machine."""


class Resolver:
    def __init__(
        self, source: Source, database: Database, branch: Branch, gate: Gate, queue: Queue | None, drain: DrainOther
    ) -> None:
        """`queue` is that of the branch, if this mount writes it."""
        self._source = source
        self._database = database
        self._branch = branch
        self._gate = gate
        self._queue = queue
        self._drain_other = drain

    async def savepoints(self) -> list[tuple[bytes, int]]:
        found = await self._gate.wait(lambda: self._source.query(lambda: savepoints.of(self._database, self._branch)))
        return [(savepoint.name.encode(), int(savepoint.version)) for savepoint in found]

    async def version(self, place: Place, last: int | None) -> int | None:
        """`last` is what the name meant before. None if it means nothing."""
        directory, name = place
        try:
            text = (name if directory == SAVEPOINTS else without_slot(name)).decode()
        except UnicodeDecodeError:
            return None
        if directory == SAVEPOINTS:
            return await self._gate.wait(
                lambda: self._source.query(lambda: savepoints.version_of(self._database, self._branch, text))
            )
        if last is not None and text.removeprefix("v") == str(last):
            return last
        if text == "now" and self._queue and self._queue.lease.is_held and self._queue.head == last:
            return last
        return await self._gate.wait(lambda: self._resolve(Ref.here(text)))

    async def _resolve(self, ref: Ref) -> int | None:
        queue = self._queue
        named = await self._source.query(lambda: refs.branch_named(self._database, self._branch, ref))
        if not queue or named not in (None, self._branch.id):
            await self._drain_other(self._branch.id if named is None else named)
            return await self._ask(ref)
        # A commit is forced only if it can change the answer: copying from the past would else force one a file.
        committed, is_behind = queue.readable, queue.readable < queue.head
        version = await self._ask(ref)
        if is_behind and version is not None and version >= committed and segment_of(version) == segment_of(committed):
            await queue.drain()
            if queue.is_halted:
                raise refusal(errno.EIO)
            return await self._ask(ref)
        return version

    async def _ask(self, ref: Ref) -> int | None:
        try:
            return await self._source.query(lambda: refs.resolve(self._database, self._branch, ref))
        except PgfsError as error:
            if getattr(error.__cause__, "sqlstate", None) in REFUSALS:
                return None
            raise
