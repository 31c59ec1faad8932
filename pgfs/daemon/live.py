"""Savepoints and rollbacks under a mount that is in use. docs/architecture.md gives the order and its reasons."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeVar
from uuid import UUID

import msgspec
import trio

from pgfs.daemon.registry import Record
from pgfs.errors import NoRoomError, PgfsError, UnavailableError
from pgfs.fuse.notifier import Notifier
from pgfs.history import rollback, savepoints
from pgfs.model import paths
from pgfs.model.clock import next_time
from pgfs.model.operations import Caller
from pgfs.model.refs import Ref
from pgfs.model.reports import Holder, Rollback, Savepoint
from pgfs.store.bridge import Bridge
from pgfs.store.database import Database, persist
from pgfs.store.trees import Trees
from pgfs.vfs import swap
from pgfs.vfs.filesystem import Filesystem

T = TypeVar("T")

_NOTHING_LOST = "pgfs status shows what is queued; none of it is lost"


class LiveBranch:
    def __init__(
        self,
        record: Record,
        writer: UUID,
        filesystem: Filesystem,
        notifier: Notifier,
        bridge: Bridge,
        database: Database,
    ) -> None:
        self._record = record
        self._branch = record.branch
        self._writer = writer
        self._filesystem = filesystem
        self._state = filesystem.state
        self._notifier = notifier
        self._bridge = bridge
        self._database = database
        self._trees = Trees(database, record.branch.workspace_id)
        self._turn = trio.Lock()

    async def drain(self) -> None:
        await self._bounded(self._state.queue.drain)

    async def savepoint(self, name: str | None, message: str | None, caller: Caller) -> Savepoint:
        async with self.taking_turn():
            await self.write_back()
            version = self._state.queue.head
            await self._drain_own_branch()
            at = datetime.now(UTC)
            return await self._query(
                lambda: savepoints.create(self._database, self._branch, version, name, message, caller.actor, at),
                "pgfs savepoints shows whether it was made, when the database is back",
            )

    async def write_back(self) -> None:
        """Brings in what programs have stored through shared mappings."""
        mappable = {handle.inode for handle in self._state.handles.values() if handle.can_dirty_pages}
        await self._notifier.invalidate(inodes=mappable)
        with contextlib.suppress(OSError):
            await self._state.gate.perform(self._filesystem.finish_versions)

    async def roll_back(self, ref: Ref | None, caller: Caller, owner: trio.Nursery) -> Rollback:
        """A rollback whose commit is in doubt must carry on until the database says, but its caller need not."""
        committing, answered = trio.Event(), trio.Event()
        outcome: list[Rollback | Exception] = []

        async def work() -> None:
            try:
                outcome.append(await self._roll_back(ref, caller, committing))
            except Exception as error:
                outcome.append(error)
            finally:
                answered.set()

        owner.start_soon(work)
        while not answered.is_set():
            in_doubt = committing.is_set() and self._state.gate.is_closed
            with trio.move_on_after(self._state.gate.stall_seconds / 2):
                await answered.wait()
            if in_doubt and self._state.gate.is_closed:
                break
        if not outcome:
            raise UnavailableError(
                "The database stopped answering while it was committing the rollback.",
                "the mount finishes it when the database is back; pgfs log shows when",
            )
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def _roll_back(self, ref: Ref | None, caller: Caller, committing: trio.Event) -> Rollback:
        state = self._state
        async with self.taking_turn():
            # All that can fail is tried before any request is held up.
            await self._drain_own_branch()
            text, version = await self._query(lambda: rollback.target(self._database, self._branch, ref))
            new = await self._query(lambda: self._trees.view(version))
            await self.write_back()
            state.gate.close()
            try:
                await self._drain_own_branch()
                plan = rollback.Plan(text, state.loader.view, new)
                if not plan.distance:
                    return plan.report()
                notices = await self._swap(plan, caller, committing)
                report = plan.report(state.queue.head)
            finally:
                state.gate.open()
            await self._tell_kernel(notices)
            return msgspec.structs.replace(report, open_for_writing=await self._holders(set(notices.inodes)))

    async def _swap(self, plan: rollback.Plan, caller: Caller, committing: trio.Event) -> swap.Notices:
        state = self._state
        among = list(state.known.by_inode) if len(state.known.by_inode) < plan.distance else None
        changes = await self._query(lambda: self._trees.changes(plan.old, plan.new, among))
        at = next_time(state.queue.head_at)
        committing.set()
        head = await self._bridge.run(
            _settle(lambda: rollback.commit(self._database, self._branch, self._writer, plan, caller, at))
        )
        return swap.swap(self._filesystem, (*plan.new, (head, head)), at, changes, among)

    async def _tell_kernel(self, notices: swap.Notices) -> None:
        try:
            await self._notifier.invalidate(notices.names, notices.parents, notices.inodes)
        finally:
            written_late = swap.settle(self._state)
        await self._notifier.invalidate(inodes=written_late)
        # getcwd fails inside a directory that moved, until its new name has been looked up.
        root = os.fsencode(self._record.path)
        moved = [inode for inode in notices.moved_directories if inode in self._state.known.by_inode]
        await self._notifier.look_up([root + await self._path(inode) for inode in moved])

    async def _holders(self, changed: set[int]) -> list[Holder]:
        handles = [h for h in self._state.handles.values() if h.can_write and h.inode in changed]
        holders = [Holder(h.caller.pid, h.caller.process, paths.as_text(await self._path(h.inode))) for h in handles]
        return list(dict.fromkeys(holders))

    async def _path(self, inode: int) -> bytes:
        try:
            return await self._state.gate.perform(self._state.known.path, inode)
        except OSError:  # the rollback has happened, and must not be reported as failed
            return b"/"

    @contextlib.asynccontextmanager
    async def taking_turn(self) -> AsyncIterator[None]:
        """A rollback that is in doubt keeps its turn for as long as the database is away."""
        await self._bounded(self._turn.acquire)
        try:
            yield
        finally:
            self._turn.release()

    async def _drain_own_branch(self) -> None:
        await self.drain()
        if rescue := self._state.queue.progress.rescue_branch:
            raise PgfsError(
                f"Another writer has taken over {self._branch}, and this mount's last changes are on branch {rescue}.",
                "unmount, and mount again",
            )

    async def _query(self, work: Callable[[], Awaitable[T]], hint: str = _NOTHING_LOST) -> T:
        result = await self._bounded(lambda: self._bridge.run(persist(work)), hint)
        self._state.gate.note_progress()
        return result

    async def _bounded(self, work: Callable[[], Awaitable[T]], hint: str = _NOTHING_LOST) -> T:
        try:
            return await self._state.gate.wait(work)
        except OSError as error:
            cause = self._state.queue.progress.problem or f"Gave up, since {error.strerror}."
            raise UnavailableError(cause, hint) from None


async def _settle(commit: Callable[[], Awaitable[T]]) -> T:
    """Repeats a commit until its outcome is certain, as that of a first attempt that found no room is."""
    try:
        return await commit()
    except NoRoomError:
        raise
    except UnavailableError:
        return await persist(commit)
