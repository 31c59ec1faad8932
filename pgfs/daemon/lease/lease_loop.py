"""Takes, holds and hands over the write lease of a mount's branch."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator

import trio

from pgfs.daemon.lease.branch_follower import ALONE, CONTENDED, FOLLOWING, LONGEST_PAUSE, BranchFollower
from pgfs.daemon.lease.catch_up import TreeUpdater
from pgfs.daemon.lease.rescue_rejoin import RescueRejoin
from pgfs.daemon.live.kernel_invalidation import KernelInvalidation
from pgfs.daemon.takeover.recovery import MountFacts
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.store.log import leases
from pgfs.store.log.leases import LeaseState, Membership
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.gate import NotYet

_IN_LINE, _NEXT_IN_LINE = 0.03, 0.004  # seconds between polls while waiting for the lease
_CONTENTION_SECONDS = 5
_TURN_SECONDS, _LONGEST_TURN_SECONDS, _IDLE_SECONDS = 0.1, 2, 0.003


class LeaseLoop(BranchFollower):
    """Only this loop lets the mount write, and only when its tree has caught up. Any code may drop the lease."""

    _HALTED_ERRNO = errno.EIO
    _HEARTBEAT_RETRY_SECONDS = LONGEST_PAUSE / 2

    def __init__(
        self,
        branch: Branch,
        filesystem: Filesystem,
        bridge: Bridge,
        membership: Membership,
        seen: LeaseState,
        catch_up: TreeUpdater,
        facts: MountFacts,
        invalidation: KernelInvalidation,
        rescue: RescueRejoin,
        on_new_policy: Callable[[], None],
    ) -> None:
        super().__init__(branch, filesystem.state, bridge, membership, seen, catch_up, facts)
        self._filesystem, self._invalidation = filesystem, invalidation
        self._rescue, self._on_new_policy = rescue, on_new_policy
        self.turn = trio.Lock()
        """While a command holds this lock, the lease is not handed over."""
        self.is_overdue = False
        """Whether the problem that the queue reports is a long wait for the lease."""
        self._is_swapping = self._has_claimed = False
        self._contended_at = -float(_CONTENTION_SECONDS)
        self._lease.is_shared = seen.is_shared
        is_current = seen.head == self._queue.head and seen.last_purge == facts.now.last_purge
        if seen.holder == membership.id and is_current:
            self._lease.grant()

    @contextlib.contextmanager
    def swapping(self) -> Iterator[None]:
        """For this mount's own rollback or edit, which needs the lease.

        Nothing inside the block may wait for the lease.
        """
        if not self._lease.is_held:
            raise PgfsError(f"This mount lost the lease of {self._branch}, so nothing was changed.", "pgfs status")
        self._is_swapping = True
        try:
            yield
        finally:
            self._is_swapping = False

    async def _step(self) -> float:
        queue, lease = self._queue, self._lease
        if queue.progress.rescue_branch and not self._is_swapping:
            self.membership, self._has_claimed = await self._rescue.rejoin(), False
        known, was_held, policy, asked_at = self._known_head(), lease.is_held, self.seen.policy, time.monotonic()
        if not await self._poll(known):
            return ALONE
        seen, lease.is_shared = self.seen, self.seen.is_shared
        if seen.policy != policy:
            self._on_new_policy()
        if not self._is_usable(known):
            if seen.holder == self.membership.id:
                await self._give_up(seen)
            return ALONE
        self._report_wait(seen)
        lease.refused_with = None
        if seen.is_wanted:
            self._contended_at = time.monotonic()
        if was_held or lease.is_held:
            if seen.holder == self.membership.id:
                self._current_at = asked_at
            return await self._hold(seen)
        if self._is_swapping or queue.head != known.version:
            queue.request()  # the committer finds out whether the queue still follows the head
            return CONTENDED
        await self._follow(asked_at)
        return await self._seek(seen)

    def _report_wait(self, seen: LeaseState) -> None:
        is_overdue = bool(self._lease.waiting) and time.monotonic() > self._lease.wanted_at + 2 * leases.SECONDS
        holder = seen.holder_place or "another writer"
        self._report(f"Writes are waiting for {holder} to let go of the branch." if is_overdue else None)
        self.is_overdue = is_overdue

    def _report(self, problem: str | None, hint: str | None = None) -> None:
        super()._report(problem, hint)
        self.is_overdue = False

    async def _hold(self, seen: LeaseState) -> float:
        """One step while this mount has the lease: hands it over if another member wants it."""
        self._has_claimed = False
        if seen.holder != self.membership.id:
            self._lease.drop()
        elif seen.is_wanted and self._lease.is_held:
            await self._hand_over(seen)
        if time.monotonic() < self._contended_at + _CONTENTION_SECONDS:
            return CONTENDED
        return FOLLOWING if seen.is_shared else ALONE

    async def _hand_over(self, seen: LeaseState) -> None:
        deadline = time.monotonic() + _LONGEST_TURN_SECONDS
        await self._let_work_end(deadline)
        with trio.move_on_after(_TURN_SECONDS) as waiting:
            await self.turn.acquire()
        if waiting.cancelled_caught:
            return
        try:
            # The next holder may take a savepoint, which must have mapped pages. Writeback needs the lease, so the wait
            # is bounded.
            with trio.move_on_after(_LONGEST_TURN_SECONDS):
                await self._invalidation.write_back_mapped_pages()
            while self._is_amid_a_call() and time.monotonic() < deadline:
                await trio.sleep(_IDLE_SECONDS)
            with contextlib.suppress(NotYet):
                self._filesystem.finish_versions()
            self._lease.drop()
        finally:
            self.turn.release()
        with trio.move_on_after(LONGEST_PAUSE):  # after that, later polls finish the handover
            await self._queue.drain()
            if not self._queue.progress.rescue_branch:
                await self._give_up(seen)

    async def _let_work_end(self, deadline: float) -> None:
        """Lets a busy mount use its whole turn, and longer if its first request is still loading what it needs."""
        queue, gate, lease = self._queue, self._state.gate, self._lease
        while (now := time.monotonic()) < deadline:
            is_starting = queue.appended_at < lease.granted_at and (gate.waiting or lease.waiting)
            is_busy = now < max(queue.appended_at, lease.granted_at) + _IDLE_SECONDS or gate.waiting
            if not (is_starting or (is_busy and now < lease.granted_at + _TURN_SECONDS)):
                return
            await trio.sleep(_IDLE_SECONDS)

    def _is_amid_a_call(self) -> bool:
        """Whether a system call that takes several FUSE requests, such as a long append, is half done."""
        now, state = time.monotonic(), self._state
        return state.stale.awaits_retry() or any(handle.appending_until > now for handle in state.handles.values())

    async def _give_up(self, seen: LeaseState) -> None:
        self._has_claimed = False
        await self._bridge.run(self.membership.give_up(seen.epoch))

    async def _seek(self, seen: LeaseState) -> float:
        """One step while this mount lacks the lease: claims it, or lines up for it, if a write is waiting."""
        membership, lease, run = self.membership, self._lease, self._bridge.run
        is_ours = seen.holder == membership.id
        if is_ours and self._has_claimed:
            self._has_claimed = False
            lease.grant()
            return CONTENDED if seen.is_shared else ALONE
        # A mount that is alone keeps the lease, so that it can go on writing while the database is away.
        wants = bool(lease.waiting) or (not seen.is_shared and (is_ours or not seen.holder))
        if is_ours and (seen.is_wanted or not wants):
            await self._give_up(seen)
            return 0
        if wants and membership.may_claim(seen):
            if membership.is_deserted(seen):
                await self._rescue.free_dead_writers()
            self._has_claimed = await run(membership.claim(seen))
            return 0 if self._has_claimed else _NEXT_IN_LINE
        await run(membership.line_up(bool(lease.waiting)))
        if not lease.waiting:
            return FOLLOWING
        self._contended_at = time.monotonic()
        return _NEXT_IN_LINE if seen.is_next and time.monotonic() < lease.wanted_at + 0.5 else _IN_LINE

    async def _beat(self) -> None:
        await super()._beat()
        if self._lease.is_held and self.seen.is_shared and self.membership.beat_due_in() < 1 - leases.SECONDS:
            self._lease.drop()  # another member may have the lease by now, and new writes would go to a rescue branch
