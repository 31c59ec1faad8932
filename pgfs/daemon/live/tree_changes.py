"""Savepoints, rollbacks and edits on a mount that is in use. docs/internals/architecture.md gives the order."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

import msgspec
import trio

from pgfs.daemon.commit.committer import CommitPipeline
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.lease.lease_loop import LeaseLoop
from pgfs.daemon.live.kernel_invalidation import KernelInvalidation
from pgfs.daemon.live.node_handover import HandoverPlanner
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.daemon.registry import Record
from pgfs.errors import DamageError, NoRoomError, PgfsError, UnavailableError
from pgfs.history import savepoints
from pgfs.history.builds.rollback_times import times_for_rollback
from pgfs.history.databases import timeline
from pgfs.history.edits import previews, rollback
from pgfs.history.edits.rollback import RollbackPlan, RollbackRequest, summarised
from pgfs.history.edits.rollback_sequence import RollbackSequence
from pgfs.model.changes import Rollback
from pgfs.model.clock import as_microseconds
from pgfs.model.operations import Caller
from pgfs.model.programs import Holder
from pgfs.model.savepoints import Savepoint, SavepointExtras
from pgfs.model.versions import View, advanced, distance, segment_of, tip_of
from pgfs.store.log import appender
from pgfs.store.log.batches import AFTER_MISSING_HISTORY
from pgfs.store.log.operation_clock import ClockReading
from pgfs.store.pg.database import Database, persist
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.store.workspaces import Head
from pgfs.vfs import swap
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.gate import patiently
from pgfs.vfs.staleness import Notices
from pgfs.vfs.swap_plan import Handover, TreeDifference

T = TypeVar("T")
Vet = Callable[[RollbackPlan], Awaitable[None]]

_REHEARSAL_SECONDS = 0.5
"""After this long, a bulk deletion is large enough to need a large rollback's queries, but still cheap to examine."""
_NOTHING_LOST = "pgfs status shows what is queued; none of it is lost"


class LiveBranch:
    """The branch of a writable mount, for the commands that name or replace its whole tree.

    They run one at a time, with the lease. Once the database has committed a change, the caches and the kernel must
    follow it, even if the command that asked for it has gone.
    """

    def __init__(
        self,
        record: Record,
        commits: CommitPipeline,
        lease_loop: LeaseLoop,
        filesystem: Filesystem,
        invalidation: KernelInvalidation,
        planner: HandoverPlanner,
        bridge: Bridge,
        database: Database,
    ) -> None:
        self._record = record
        self._branch = record.branch
        self._commits, self._lease_loop = commits, lease_loop
        self._filesystem = filesystem
        self._state = filesystem.state
        self._invalidation, self._planner = invalidation, planner
        self._bridge = bridge
        self._database = database
        self._trees = Trees(database, record.branch.workspace_id)
        self._turn = lease_loop.turn
        self._doubt: object = None

    async def drain(self, write_back: bool = False) -> None:
        if write_back:
            async with self.taking_turn():
                await self.write_back()
        if not self._filesystem.commit_at_once():
            await self.bounded(self._state.queue.drain)
        self._require_history()

    def _require_history(self) -> None:
        if self._state.queue.is_halted:
            raise DamageError(self._lease_loop.loss, AFTER_MISSING_HISTORY)

    async def savepoint(
        self, name: str | None, message: str | None, caller: Caller, extras: SavepointExtras, expect: str | None = None
    ) -> Savepoint:
        async with self._holding():
            if self._state.fsync_errors.take_unreported():
                raise self._rescued()
            await self.write_back()
            version = self._state.queue.head
            await self._drain_own_branch()
            if expect is not None:
                workspace = self._branch.workspace_id
                await self.query(lambda: previews.require_current(self._database, workspace, expect, version))
            at = datetime.now(UTC)
            return await self.query(
                lambda: savepoints.create(
                    self._database, self._branch, version, name, message, caller.actor, extras, at
                ),
                "pgfs savepoints shows whether it was made, when the database is back",
            )

    async def settled_head(self) -> int:
        """The head, after everything that programs have written is committed, including writes to shared mappings."""
        async with self._holding():
            await self.write_back()
            version = self._state.queue.head
            await self._drain_own_branch()
            return version

    async def automatic_savepoint(self, reason: savepoints.AutomaticReason, version: int | None) -> str:
        """Makes sure that the version, by default the head, has a savepoint. Returns its name."""
        async with self._holding():
            await self.write_back()
            tip = version or self._state.queue.head
            await self._drain_own_branch()
            view = await self.query(lambda: self._trees.view(tip))
            return await self.query(lambda: savepoints.ensure(self._database, self._branch, view, reason))

    async def is_housekeeping(self, old: int, new: int) -> bool:
        """Whether nothing but the housekeeping of database servers lies between two versions."""
        await self.drain()
        return await self.query(lambda: timeline.is_housekeeping(self._database, self._branch.workspace_id, old, new))

    async def write_back(self) -> None:
        """Queues the writes that programs have made through shared mappings."""
        await self._invalidation.write_back_mapped_pages()
        with contextlib.suppress(OSError):
            await self._state.gate.perform(self._filesystem.finish_versions)

    async def roll_back(self, request: RollbackRequest, vet: Vet, owner: trio.Nursery) -> Rollback:
        """`vet` may refuse the plan by raising. It runs with the gate closed, so programs cannot interfere."""
        return await self._detached_if_in_doubt(lambda: self._roll_back(request, vet), "rollback", owner)

    async def rehearse_rollback(self, version: int) -> None:
        """Runs a rollback's read-only queries when a bulk deletion begins, since a rollback is likely to follow.

        PostgreSQL takes longer to plan them for the first time than the rollback itself takes.
        """
        await self._invalidation.notifier.look_up([b"/"])  # starts the notifier process
        await trio.sleep(_REHEARSAL_SECONDS)
        old, database = self._state.loader.view, self._database
        if segment_of(tip_of(old)) == segment_of(version) and version < tip_of(old):
            plan = RollbackPlan("", old, advanced(old, version))
            await self._bridge.run(times_for_rollback(database, self._branch, old, plan.new))
            await self._bridge.run(summarised(database, self._branch, plan.report()))

    async def lend(self, client: Client, owner: trio.Nursery, purges: PurgeInvalidation | None) -> list[Holder]:
        """Lets the client append to the branch while writes wait, then shows what it appended.

        `purges` is given for a purge, which changes history without moving the head.
        """
        return await self._detached_if_in_doubt(lambda: self._lend(client, purges), "change", owner)

    async def _detached_if_in_doubt(self, change: Callable[[], Awaitable[T]], noun: str, owner: trio.Nursery) -> T:
        """Runs the change in `owner`, and stops waiting for it if the database does not answer its commit.

        The change itself goes on until the database tells whether it was committed.
        """
        answered = trio.Event()
        outcome: list[T | Exception] = []

        async def work() -> None:
            try:
                outcome.append(await change())
            except Exception as error:
                outcome.append(error)
            finally:
                answered.set()

        owner.start_soon(work)
        while not answered.is_set():
            doubt = self._doubt
            with trio.move_on_after(self._state.gate.stall_seconds / 2):
                await answered.wait()
            if doubt is not None and doubt is self._doubt:
                break
        if not outcome:
            raise UnavailableError(
                f"The database stopped answering while it was committing the {noun}.",
                "the mount finishes it when the database is back; pgfs log shows when",
            )
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def _until_certain(self, work: Coroutine[Any, Any, T]) -> T:
        with self._in_doubt():
            return await self._bridge.run(work)

    @contextlib.contextmanager
    def _in_doubt(self) -> Iterator[None]:
        self._doubt = object()
        try:
            yield
        finally:
            self._doubt = None

    async def _lend(self, client: Client, purges: PurgeInvalidation | None) -> list[Holder]:
        state = self._state
        async with self._holding():
            await self._drain_own_branch()
            await self.write_back()
            with self._lease_loop.swapping(), state.queue.held():
                await self._drain_own_branch()
                loan = await self.query(lambda: appender.lend(self._database, self._branch, self._commits.writer.id))
                await client.send(protocol.encode_result(loan))
                while await client.shows_life(state.gate.stall_seconds / 2):
                    state.gate.prolong()
                state.gate.prolong()
                head = await self._until_certain(persist(lambda: appender.reclaim(self._database, self._branch, loan)))
                if head.version == loan.head and not purges:
                    return []
                notices, handover = (await self._forget(purges), Handover()) if purges else await self._catch_up(head)
            await self._write_again(handover.kept)
            await self._invalidation.tell(notices)
            return [] if purges else await self._holders(notices, handover)

    async def _forget(self, purges: PurgeInvalidation) -> Notices:
        membership = self._commits.writer.membership
        number = (await self._until_certain(persist(membership.look))).last_purge
        notices = await purges.forget()
        self._lease_loop.note_purge(number)
        return notices

    async def _catch_up(self, head: Head) -> tuple[Notices, Handover]:
        new = await self._until_certain(persist(lambda: self._trees.view(head.version)))
        with self._state.gate.closed():
            return await self._swap_to_committed(new, as_microseconds(head.at))

    async def _swap_to_committed(self, new: View, at: int) -> tuple[Notices, Handover]:
        old = self._state.loader.view
        among = self._known_if_fewer(distance(old, new))
        changes = await self._until_certain(persist(lambda: self._trees.changes(old, new, among)))
        difference = TreeDifference(old, new, changes, among)
        with self._in_doubt():
            handover = await self._planner.plan(difference, is_own=True)
        return swap.swap(self._filesystem, difference, handover, at, True), handover

    def _known_if_fewer(self, operations: int) -> list[int] | None:
        """The inodes that the kernel knows, if comparing those is less work than reading the operations."""
        known = self._state.known.by_inode
        return list(known) if len(known) < operations else None

    async def _roll_back(self, request: RollbackRequest, vet: Vet) -> Rollback:
        sequence = _LiveRollback(self, request, vet)
        async with self._holding():
            await self._drain_own_branch()
            report = await sequence.run()
            if sequence.swapped:
                notices, handover = sequence.swapped
                await self._invalidation.tell(notices)
                report = msgspec.structs.replace(report, open_for_writing=await self._holders(notices, handover))
        await trio.sleep(sequence.seconds_to_wait())
        return report

    async def _write_again(self, kept: dict[int, bytes]) -> None:
        """Writes the content in Handover.kept back into its open files. Call this before any other request can run.

        A failure is ignored, since the swap has happened and must not be reported as failed.
        """
        files, numbers = self._filesystem.files, {h.inode: n for n, h in self._state.handles.items() if h.can_write}
        for inode in kept.keys() & numbers.keys():
            with contextlib.suppress(UnavailableError):
                await self.bounded(partial(patiently, files.write, numbers[inode], 0, kept[inode]))

    async def _holders(self, notices: Notices, handover: Handover) -> list[Holder]:
        if any(handle.can_write and handle.inode in notices.inodes for handle in self._state.handles.values()):
            with contextlib.suppress(UnavailableError):  # the swap has happened, and must not be reported as failed
                return await self.bounded(lambda: self._planner.holders(notices.inodes, handover))
        return []

    @contextlib.asynccontextmanager
    async def _holding(self) -> AsyncIterator[None]:
        """Takes the turn and the lease. Once this mount has the lease, other mounts have committed their queues."""
        queue = self._state.queue
        async with self.taking_turn():
            await self.bounded(queue.lease.wait)
            self._require_history()
            if not queue.lease.is_held:
                raise PgfsError(queue.problem or f"{self._branch} cannot be written.", queue.hint or "pgfs status")
            yield

    @contextlib.asynccontextmanager
    async def taking_turn(self) -> AsyncIterator[None]:
        """The wait is bounded, since a rollback whose commit is in doubt keeps the turn while the database is down."""
        await self.bounded(self._turn.acquire)
        try:
            yield
        finally:
            self._turn.release()

    async def _drain_own_branch(self) -> None:
        queue, rescues = self._state.queue, self._state.queue.rescues
        await self.drain()
        if queue.progress.rescue_branch or queue.rescues != rescues:
            raise self._rescued()

    def _rescued(self) -> PgfsError:
        rescue = self._state.queue.last_rescue
        return PgfsError(
            f"This mount was cut off from {self._branch}, and what it had queued is on branch {rescue}.",
            f"pgfs merge {rescue} brings it back; to go on without it, run the command again",
        )

    async def query(self, work: Callable[[], Awaitable[T]], hint: str = _NOTHING_LOST) -> T:
        result = await self.bounded(lambda: self._bridge.run(persist(work)), hint)
        self._state.gate.note_progress()
        return result

    async def bounded(self, work: Callable[[], Awaitable[T]], hint: str = _NOTHING_LOST) -> T:
        try:
            return await self._state.gate.wait(work)
        except OSError as error:
            cause = self._state.queue.backlog().problem or f"Gave up, since {error.strerror}."
            raise UnavailableError(cause, hint) from None


class _LiveRollback(RollbackSequence):
    """The stages that a mount adds to a rollback. It belongs to LiveBranch, and uses its private members."""

    def __init__(self, live: LiveBranch, request: RollbackRequest, vet: Vet) -> None:
        super().__init__(live._database, live._branch, request, live._state.loader.view)
        self._live, self._state, self._vet = live, live._state, vet
        self.swapped: tuple[Notices, Handover] | None = None
        """Set once the caches show the new tree. The kernel must then get the notices, with the gate open."""

    async def present(self) -> View:
        await self._live._drain_own_branch()
        return self._state.loader.view

    def writer(self) -> UUID:
        return self._live._commits.writer.id

    def read_clock(self) -> ClockReading:
        return self._state.queue.stamp()

    @contextlib.asynccontextmanager
    async def holding_writes(self) -> AsyncIterator[None]:
        await self._live.write_back()  # first, since the kernel's write-back would itself be held
        with self._live._lease_loop.swapping(), self._state.queue.held():
            yield

    @contextlib.asynccontextmanager
    async def holding_all_requests(self) -> AsyncIterator[None]:
        with self._live._lease_loop.swapping(), self._state.gate.closed():
            yield

    async def apply(self, plan: RollbackPlan) -> int:
        await self._vet(plan)
        self.swapped = _, handover = await self._commit_and_swap(plan)
        head = self._state.queue.head
        await self._live._write_again(handover.kept)
        return head

    async def _commit_and_swap(self, plan: RollbackPlan) -> tuple[Notices, Handover]:
        live = self._live
        if plan.removals.entries:  # the new tree then differs from the target, and can be read only after the commit
            head, at, _ = await self.commit(plan)
            return await live._swap_to_committed((*plan.new, (head, head)), at)
        among = live._known_if_fewer(plan.distance)
        changes = await self.query(lambda: live._trees.changes(plan.old, plan.new, among))
        difference = TreeDifference(plan.old, plan.new, changes, among)
        handover = await live.bounded(lambda: live._planner.plan(difference, is_own=True))
        head, at, states = await self.commit(plan)
        difference = difference._replace(new=(*plan.new, (head, head)), changes=rollback.with_states(changes, states))
        return swap.swap(live._filesystem, difference, handover, at, True), handover

    async def query(self, work: Callable[[], Awaitable[T]]) -> T:
        return await self._live.query(work)

    async def write(self, work: Callable[[], Awaitable[T]]) -> T:
        return await self._live._until_certain(_commit_for_certain(work))


async def _commit_for_certain(commit: Callable[[], Awaitable[T]]) -> T:
    """Repeats a commit until the database answers. A first attempt that finds the disk full has surely failed."""
    try:
        return await commit()
    except NoRoomError:
        raise
    except UnavailableError:
        return await persist(commit)
