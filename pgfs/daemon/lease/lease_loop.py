"""A mount's part in its branch: it follows what others commit, and takes its turn with the lease.

Only the loop here grants the lease, and only when the tree has caught up. Anything may drop it.
"""

import contextlib
import errno
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

import trio

from pgfs.daemon.lease.catch_up import CatchUp
from pgfs.daemon.lease.rescue_rejoin import RescueRejoin
from pgfs.daemon.space import gc_roots
from pgfs.daemon.takeover.recovery import MountFacts
from pgfs.errors import PgfsError
from pgfs.model.clock import as_datetime
from pgfs.model.measurements import Share
from pgfs.model.reports import Branch
from pgfs.store.log import leases
from pgfs.store.log.batches import AFTER_MISSING_HISTORY, missing_history
from pgfs.store.log.leases import LeaseState, Membership
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.workspaces import Head
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

# Seconds between looks.
_ALONE, _FOLLOWING, _IN_LINE, _CONTENDED, _NEXT_IN_LINE = 1, 0.07, 0.03, 0.015, 0.004
_CONTENTION_SECONDS = 5
_TURN_SECONDS, _LONGEST_TURN_SECONDS, _IDLE_SECONDS = 0.1, 2, 0.003
_LONGEST_PAUSE = 0.5
_READER_RETRY_SECONDS = 30


class LeaseLoop:
    def __init__(
        self,
        branch: Branch,
        state: MountState,
        bridge: Bridge,
        membership: Membership,
        standing: LeaseState,
        following: CatchUp,
        rejoining: RescueRejoin | None,
        facts: MountFacts,
    ) -> None:
        """Without `rejoining` the mount is read-only."""
        self._branch, self._state, self._queue, self._lease = branch, state, state.queue, state.queue.lease
        self._bridge, self._membership, self._following, self._rejoining = bridge, membership, following, rejoining
        self.standing, self._facts = standing, facts
        if facts.now.last_purge is None:
            self.note_purge(standing.last_purge)
        self.loss = ""
        """Why the queue is halted."""
        self.turn = trio.Lock()
        """Whoever has it keeps the lease from being handed over."""
        self.write_back: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self.finish_versions: Callable[[], None] = lambda: None
        self.on_policy: Callable[[], object] = lambda: None
        self.is_overdue = False
        """The problem that it reports is the wait for the lease."""
        self._is_swapping = self._has_claimed = False
        self._current_at = time.monotonic()
        self._contended_at = -float(_CONTENTION_SECONDS)
        self._looked = trio.Event()
        self._running, self._stopped = trio.CancelScope(), trio.Event()
        self._lease.is_shared = bool(rejoining) and standing.is_shared
        is_current = standing.head == self._queue.head and standing.last_purge == facts.now.last_purge
        if standing.holder == membership.id and is_current:
            self._lease.grant()

    async def run(self) -> None:
        with self._running:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_beating)
                await self._keep_looking()
        self._stopped.set()

    async def stop(self) -> None:
        self._running.cancel()
        await self._stopped.wait()

    async def catch_up(self) -> None:
        """Returns when programs see all that was committed before the call."""
        await self.look()
        await self._following.telling.told()

    async def look(self) -> None:
        """As catch_up(), but the kernel may yet have to be told."""
        looked = self._looked
        self._lease.stirred.set()
        await looked.wait()

    def note_purge(self, number: int) -> None:
        """The mount has forgotten what that purge removed."""
        self._facts.save(last_purge=number)

    def share(self) -> Share:
        now, queue, lease = time.monotonic(), self._queue, self._lease
        waited = now - lease.wanted_at if lease.waiting and not lease.is_held else 0
        is_rejoining = bool(queue.progress.rescue_branch)
        stale = round(now - self._current_at, 3)
        return Share(lease.is_held, self.standing.holder_place, round(waited, 3), stale, is_rejoining, queue.rescues)

    @contextlib.contextmanager
    def swapping(self) -> Iterator[None]:
        """For this mount's own rollback or edit. Nothing within it may wait for the lease."""
        if not self._lease.is_held:
            raise PgfsError(f"This mount lost its turn at {self._branch}, so nothing was changed.", "pgfs status")
        self._is_swapping = True
        try:
            yield
        finally:
            self._is_swapping = False

    async def _keep_looking(self) -> None:
        failures = 0
        while True:
            looked, self._looked, stirred = self._looked, trio.Event(), trio.Event()
            self._lease.stirred = stirred
            try:
                pause, failures = await self._step(), 0
            except PgfsError as error:
                pause, failures = min(0.02 * 2**failures, _LONGEST_PAUSE), min(failures + 1, 10)
                stirred = trio.Event()
                if failures > 1:  # the first may be an idle connection that was cut
                    self._report(error.cause, error.hint)
            looked.set()
            with trio.move_on_after(pause):
                await stirred.wait()

    async def _step(self) -> float:
        """Returns the seconds until the next."""
        queue, lease = self._queue, self._lease
        if self._rejoining and queue.progress.rescue_branch and not self._is_swapping:
            self._membership, self._has_claimed = await self._rejoining.rejoin(), False
        known, was_held = Head(queue.readable, as_datetime(queue.readable_at)), lease.is_held
        asked_at = time.monotonic()
        try:
            earlier, standing = self.standing, await self._bridge.run(self._membership.look(known))
        except leases.GoneError as error:
            if self.standing.is_deleted:
                raise
            self._halt(f"{error.cause} It was erased, or a standby that was behind has taken over.")
            return _ALONE
        self.standing, lease.is_shared = standing, bool(self._rejoining) and standing.is_shared
        if standing.policy != earlier.policy:
            self.on_policy()
        if not await self._is_usable(standing, known):
            return _ALONE
        if standing.is_wanted:
            self._contended_at = time.monotonic()
        if was_held or lease.is_held:
            if standing.holder == self._membership.id:
                self._current_at = asked_at
            return await self._hold(standing)
        if self._is_swapping or queue.head != known.version:
            queue.request()  # the committer finds out whether its queue still follows the head
            return _CONTENDED
        if standing.head != queue.head:
            await self._following.catch_up(Head(standing.head, standing.head_at))
        if standing.last_purge != self._facts.now.last_purge:
            await self._following.forget()
            self.note_purge(standing.last_purge)
        self._current_at = asked_at
        return await self._seek(standing) if self._rejoining else _FOLLOWING

    async def _is_usable(self, standing: LeaseState, known: Head) -> bool:
        self._queue.set_halted(not standing.has_history)
        if not standing.has_history:
            self._halt(missing_history(known.version))
        elif standing.is_deleted:
            self._report(f"{self._branch} was deleted.")
            self._lease.refuse(errno.EROFS)
        else:
            is_overdue = self._lease.waiting and time.monotonic() > self._lease.wanted_at + 2 * leases.SECONDS
            holder = standing.holder_place or "another writer"
            self._report(f"Writes are waiting for {holder} to let go of the branch." if is_overdue else None)
            self.is_overdue = bool(is_overdue)
            self._lease.refused_with = None if self._rejoining else errno.EROFS
            return True
        if standing.holder == self._membership.id:
            await self._give_up(standing)
        return False

    def _halt(self, loss: str) -> None:
        self.loss = loss
        self._queue.set_halted(True)
        self._report(loss, AFTER_MISSING_HISTORY)
        self._lease.refuse(errno.EIO if self._rejoining else errno.EROFS)

    def _report(self, problem: str | None, hint: str | None = None) -> None:
        if problem != self._queue.problem:
            log.warning("%s", problem or "The branch can be used again.")
        self._queue.problem, self._queue.hint, self.is_overdue = problem, hint, False
        if not problem and self._queue.readable == self._queue.head:
            self._state.gate.note_progress()

    async def _hold(self, standing: LeaseState) -> float:
        self._has_claimed = False
        if standing.holder != self._membership.id:
            self._lease.drop()
        elif standing.is_wanted and self._lease.is_held:
            await self._hand_over(standing)
        if time.monotonic() < self._contended_at + _CONTENTION_SECONDS:
            return _CONTENDED
        return _FOLLOWING if standing.is_shared else _ALONE

    async def _hand_over(self, standing: LeaseState) -> None:
        deadline = time.monotonic() + _LONGEST_TURN_SECONDS
        await self._let_work_end(deadline)
        with trio.move_on_after(_TURN_SECONDS) as waiting:
            await self.turn.acquire()
        if waiting.cancelled_caught:
            return
        try:
            # As for a savepoint, which is what the next may want. Writeback needs the lease, so the wait is bounded.
            with trio.move_on_after(_LONGEST_TURN_SECONDS):
                await self.write_back()
            while self._is_amid_a_call() and time.monotonic() < deadline:
                await trio.sleep(_IDLE_SECONDS)
            self.finish_versions()
            self._lease.drop()
        finally:
            self.turn.release()
        with trio.move_on_after(_LONGEST_PAUSE):  # else the next steps see to the rest
            await self._queue.drain()
            if not self._queue.progress.rescue_branch:
                await self._give_up(standing)

    async def _let_work_end(self, deadline: float) -> None:
        """A busy mount gets its whole turn, and a longer one if its first request is still loading what it needs."""
        queue, gate, lease = self._queue, self._state.gate, self._lease
        while (now := time.monotonic()) < deadline:
            is_starting = queue.appended_at < lease.granted_at and (gate.waiting or lease.waiting)
            is_busy = now < max(queue.appended_at, lease.granted_at) + _IDLE_SECONDS or gate.waiting
            if not (is_starting or (is_busy and now < lease.granted_at + _TURN_SECONDS)):
                return
            await trio.sleep(_IDLE_SECONDS)

    def _is_amid_a_call(self) -> bool:
        """Of one that takes several requests."""
        now, state = time.monotonic(), self._state
        return state.stale.awaits_retry() or any(handle.appending_until > now for handle in state.handles.values())

    async def _give_up(self, standing: LeaseState) -> None:
        self._has_claimed = False
        await self._bridge.run(self._membership.give_up(standing.epoch))

    async def _seek(self, standing: LeaseState) -> float:
        membership, lease, run = self._membership, self._lease, self._bridge.run
        is_ours = standing.holder == membership.id
        if is_ours and self._has_claimed:
            self._has_claimed = False
            lease.grant()
            return _CONTENDED if standing.is_shared else _ALONE
        # A mount that is alone keeps the lease, so that it can go on when the database is away.
        wants = bool(lease.waiting) or (not standing.is_shared and (is_ours or not standing.holder))
        if is_ours and (standing.is_wanted or not wants):
            await self._give_up(standing)
            return 0
        if wants and membership.may_claim(standing):
            if membership.is_deserted(standing):
                assert self._rejoining
                await self._rejoining.free_dead_writers()
            self._has_claimed = await run(membership.claim(standing))
            return 0 if self._has_claimed else _NEXT_IN_LINE
        await run(membership.line_up(bool(lease.waiting)))
        if not lease.waiting:
            return _FOLLOWING
        self._contended_at = time.monotonic()
        return _NEXT_IN_LINE if standing.is_next and time.monotonic() < lease.wanted_at + 0.5 else _IN_LINE

    async def _keep_beating(self) -> None:
        while True:
            await trio.sleep(max(self._membership.beat_due_in(), _CONTENDED))
            membership = self._membership
            if membership.beat_due_in() <= 0 and not self._queue.progress.rescue_branch:
                membership.settled = gc_roots.settled(self._state) or membership.settled
                self._facts.note(settled=membership.settled)
                try:
                    # One that arrived after the mount has left would count as a member.
                    with trio.CancelScope(deadline=trio.current_time() + leases.BEAT_SECONDS, shield=True):
                        await self._bridge.run(membership.beat())
                except PgfsError:
                    await trio.sleep(_LONGEST_PAUSE / 2 if self._rejoining else _READER_RETRY_SECONDS)
            if self._lease.is_held and self.standing.is_shared and membership.beat_due_in() < 1 - leases.SECONDS:
                self._lease.drop()  # another may have it by now, and what is written here would only be rescued
