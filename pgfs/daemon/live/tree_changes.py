"""Savepoints, rollbacks and edits under a mount in use. docs/internals/architecture.md gives the order."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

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
from pgfs.history.builds.new_times import NewTimes
from pgfs.history.builds.rollback_times import stamps_for
from pgfs.history.edits import previews, rollback
from pgfs.history.edits.rollback import summarised
from pgfs.history.trees.thinned_files import removals_for
from pgfs.model.changes import Rollback
from pgfs.model.clock import as_microseconds
from pgfs.model.operations import Attributes, Caller
from pgfs.model.programs import Holder
from pgfs.model.refs import Ref
from pgfs.model.savepoints import Extras, Savepoint
from pgfs.model.versions import View, advanced, distance, segment_of, tip_of
from pgfs.store.log import appender
from pgfs.store.log.batches import AFTER_MISSING_HISTORY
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
Vet = Callable[[rollback.RollbackPlan], Awaitable[None]]

_REHEARSAL_SECONDS = 0.5
"""By then it is large enough to need the queries of a large one, and small enough to cost little."""
_NOTHING_LOST = "pgfs status shows what is queued; none of it is lost"


class LiveBranch:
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
        self, name: str | None, message: str | None, caller: Caller, extras: Extras, expect: str | None = None
    ) -> Savepoint:
        async with self._holding():
            if self._state.losses.take_unreported():
                raise self._rescued()
            await self.write_back()
            version = self._state.queue.head
            await self._drain_own_branch()
            await self._require_current(expect, version)
            at = datetime.now(UTC)
            return await self.query(
                lambda: savepoints.create(
                    self._database, self._branch, version, name, message, caller.actor, extras, at
                ),
                "pgfs savepoints shows whether it was made, when the database is back",
            )

    async def _require_current(self, expect: str | None, head: int, source: int | None = None) -> None:
        if expect is not None:
            workspace = self._branch.workspace_id
            await self.query(lambda: previews.require_current(self._database, workspace, expect, head, source))

    async def settled_head(self) -> int:
        """With all that programs have stored, and committed."""
        async with self._holding():
            await self.write_back()
            version = self._state.queue.head
            await self._drain_own_branch()
            return version

    async def automatic_savepoint(self, occasion: savepoints.AutomaticReason, version: int | None) -> str:
        """Of a version, or of the present."""
        async with self._holding():
            await self.write_back()
            tip = version or self._state.queue.head
            await self._drain_own_branch()
            view = await self.query(lambda: self._trees.view(tip))
            return await self.query(lambda: savepoints.ensure(self._database, self._branch, view, occasion))

    async def write_back(self) -> None:
        """Brings in what programs have stored through shared mappings."""
        await self._invalidation.write_back_mapped_pages()
        with contextlib.suppress(OSError):
            await self._state.gate.perform(self._filesystem.finish_versions)

    async def roll_back(self, order: rollback.RollbackRequest, vet: Vet, owner: trio.Nursery) -> Rollback:
        """`vet` may refuse it by raising. No file can be opened or written from then on."""
        return await self._outlasting_doubt(lambda: self._roll_back(order, vet), "rollback", owner)

    async def rehearse_rollback(self, version: int) -> None:
        """For a bulk deletion that has just begun. Planning the queries takes longer than the rollback itself."""
        await self._invalidation.notifier.look_up([b"/"])  # which starts it
        await trio.sleep(_REHEARSAL_SECONDS)
        old, database = self._state.loader.view, self._database
        if segment_of(tip_of(old)) == segment_of(version) and version < tip_of(old):
            plan = rollback.RollbackPlan("", old, advanced(old, version))
            await self._bridge.run(stamps_for(database, self._branch, old, plan.new))
            await self._bridge.run(summarised(database, self._branch, plan.report()))

    async def lend(self, client: Client, owner: trio.Nursery, purges: PurgeInvalidation | None) -> list[Holder]:
        """`forgetting` is for a purge, which changes history without moving the head."""
        return await self._outlasting_doubt(lambda: self._lend(client, purges), "change", owner)

    async def _outlasting_doubt(self, change: Callable[[], Awaitable[T]], noun: str, owner: trio.Nursery) -> T:
        """A change whose commit is in doubt must carry on until the database says, but its caller need not."""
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
        known = self._state.known.by_inode
        return list(known) if len(known) < operations else None

    async def _roll_back(self, order: rollback.RollbackRequest, vet: Vet) -> Rollback:
        state = self._state
        async with self._holding():
            # All that can fail is tried before any request is held up.
            await self._drain_own_branch()
            text, new = await self.query(lambda: self._target(order.ref))
            removals = await self.query(lambda: removals_for(self._database, self._branch, new))
            await self.write_back()
            with self._lease_loop.swapping(), state.queue.held():  # readers go on, and no write comes before the gate
                await self._drain_own_branch()
                stamps = await self.query(lambda: stamps_for(self._database, self._branch, state.loader.view, new))
            with self._lease_loop.swapping(), state.gate.closed():
                await self._drain_own_branch()
                plan = rollback.RollbackPlan(text, state.loader.view, new, removals)
                await self._require_current(order.expect, tip_of(plan.old), tip_of(new))
                effects = []
                if order.only_own or order.may_have_effects:
                    effects = await self.query(lambda: rollback.vet(self._database, self._branch, plan, order))
                if not plan.distance:
                    return plan.report(None, effects)
                await vet(plan)
                notices, handover = await self._swap(plan, order.caller, stamps)
                report = plan.report(state.queue.head, effects)
                await self._write_again(handover.kept)
            await self._invalidation.tell(notices)
            report = msgspec.structs.replace(report, open_for_writing=await self._holders(notices, handover))
        await trio.sleep(stamps.seconds_ahead())
        return report

    async def _target(self, ref: Ref | None) -> tuple[str, View]:
        text, version = await rollback.target(self._database, self._branch, ref)
        return text, await self._trees.view(version)

    async def _swap(self, plan: rollback.RollbackPlan, caller: Caller, stamps: NewTimes) -> tuple[Notices, Handover]:
        async def commit() -> tuple[View, int, dict[int, Attributes]]:
            dated, states, writer = self._state.queue.stamp(), stamps.states(), self._commits.writer.id
            head = await self._until_certain(
                _settle(lambda: rollback.commit(self._database, self._branch, writer, plan, caller, dated, states))
            )
            return (*plan.new, (head, head)), dated.at, states

        if plan.removals.entries:  # its tree is not the target's, and cannot be read before it is stored
            new, at, _ = await commit()
            return await self._swap_to_committed(new, at)
        among = self._known_if_fewer(plan.distance)
        changes = await self.query(lambda: self._trees.changes(plan.old, plan.new, among))
        difference = TreeDifference(plan.old, plan.new, changes, among)
        handover = await self.bounded(lambda: self._planner.plan(difference, is_own=True))
        new, at, states = await commit()
        difference = difference._replace(new=new, changes=rollback.with_states(changes, states))
        return swap.swap(self._filesystem, difference, handover, at, True), handover

    async def _write_again(self, kept: dict[int, bytes]) -> None:
        """Call before any request can come between. The swap has happened, so a failure here is not its own."""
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
        """With the lease, and so with all that other mounts had queued."""
        queue = self._state.queue
        async with self.taking_turn():
            await self.bounded(queue.lease.wait)
            self._require_history()
            if not queue.lease.is_held:
                raise PgfsError(queue.problem or f"{self._branch} cannot be written.", queue.hint or "pgfs status")
            yield

    @contextlib.asynccontextmanager
    async def taking_turn(self) -> AsyncIterator[None]:
        """A rollback that is in doubt keeps its turn for as long as the database is away."""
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


async def _settle(commit: Callable[[], Awaitable[T]]) -> T:
    """Repeats a commit until its outcome is certain, as that of a first attempt that found no room is."""
    try:
        return await commit()
    except NoRoomError:
        raise
    except UnavailableError:
        return await persist(commit)
