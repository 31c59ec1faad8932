"""Polls a mount's branch, and keeps the mount's tree up to date with what others commit."""

import errno
import logging
import time

import trio

from pgfs.daemon.lease.catch_up import TreeUpdater
from pgfs.daemon.space import gc_roots
from pgfs.daemon.takeover.recovery import MountFacts
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.clock import as_datetime
from pgfs.model.measurements import Share
from pgfs.store.log import leases
from pgfs.store.log.batches import AFTER_MISSING_HISTORY, missing_history
from pgfs.store.log.leases import LeaseState, Membership
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.workspaces import Head
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

# Seconds between polls: without other members, with others, and while members compete for the lease.
ALONE, FOLLOWING, CONTENDED = 1, 0.07, 0.015
LONGEST_PAUSE = 0.5


class BranchFollower:
    """The whole loop of a read-only mount. LeaseLoop extends it for a mount that writes."""

    _HALTED_ERRNO = errno.EROFS
    """What a write gets once the database has lost the mount's tree."""
    _HEARTBEAT_RETRY_SECONDS = 30.0
    """Long, since on a replica every heartbeat fails."""

    def __init__(
        self,
        branch: Branch,
        state: MountState,
        bridge: Bridge,
        membership: Membership,
        seen: LeaseState,
        catch_up: TreeUpdater,
        facts: MountFacts,
    ) -> None:
        self._branch, self._state, self._queue, self._lease = branch, state, state.queue, state.queue.lease
        self._bridge, self.membership, self._catch_up, self._facts = bridge, membership, catch_up, facts
        self.seen = seen
        """The branch as the latest poll found it."""
        if facts.now.last_purge is None:
            self.note_purge(seen.last_purge)
        self.loss = ""
        """Why the queue is halted."""
        self._current_at = time.monotonic()
        self._looked = trio.Event()
        self._running, self._stopped = trio.CancelScope(), trio.Event()

    async def run(self) -> None:
        with self._running:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_beating)
                await self._keep_looking()
        self._stopped.set()

    async def stop(self) -> None:
        self._running.cancel()
        await self._stopped.wait()

    async def look(self) -> None:
        """Returns when the tree has all that was committed before the call. The kernel may not have been told yet."""
        looked = self._looked
        self._lease.stirred.set()
        await looked.wait()

    def note_purge(self, number: int) -> None:
        """Records that the mount has dropped what that purge removed."""
        self._facts.save(last_purge=number)

    def share(self) -> Share:
        now, queue, lease = time.monotonic(), self._queue, self._lease
        waited = now - lease.wanted_at if lease.waiting and not lease.is_held else 0
        is_rejoining = bool(queue.progress.rescue_branch)
        stale = round(now - self._current_at, 3)
        return Share(lease.is_held, self.seen.holder_place, round(waited, 3), stale, is_rejoining, queue.rescues)

    async def _keep_looking(self) -> None:
        failures = 0
        while True:
            looked, self._looked, stirred = self._looked, trio.Event(), trio.Event()
            self._lease.stirred = stirred
            try:
                pause, failures = await self._step(), 0
            except PgfsError as error:
                pause, failures = min(0.02 * 2**failures, LONGEST_PAUSE), min(failures + 1, 10)
                stirred = trio.Event()
                if failures > 1:  # the first may be an idle connection that was cut
                    self._report(error.cause, error.hint)
            looked.set()
            with trio.move_on_after(pause):
                await stirred.wait()

    async def _step(self) -> float:
        """One poll, and what follows from it. Returns the seconds until the next."""
        known, asked_at = self._known_head(), time.monotonic()
        if not (await self._poll(known) and self._is_usable(known)):
            return ALONE
        self._report(None)
        await self._follow(asked_at)
        return FOLLOWING

    def _known_head(self) -> Head:
        return Head(self._queue.readable, as_datetime(self._queue.readable_at))

    async def _poll(self, known: Head) -> bool:
        """Updates `seen`. If the database no longer has the branch, halts the mount and returns False."""
        try:
            self.seen = await self._bridge.run(self.membership.look(known))
        except leases.GoneError as error:
            if self.seen.is_deleted:
                raise
            self._halt(f"{error.cause} It was erased, or a standby that was behind has taken over.")
            return False
        return True

    def _is_usable(self, known: Head) -> bool:
        """If the branch is deleted or has lost this mount's tree, reports that and makes writes fail."""
        self._queue.set_halted(not self.seen.has_history)
        if not self.seen.has_history:
            self._halt(missing_history(known.version))
        elif self.seen.is_deleted:
            self._report(f"{self._branch} was deleted.")
            self._lease.refuse(errno.EROFS)
        return self.seen.has_history and not self.seen.is_deleted

    async def _follow(self, asked_at: float) -> None:
        seen = self.seen
        if seen.head != self._queue.head:
            await self._catch_up.move_to(Head(seen.head, seen.head_at))
        if seen.last_purge != self._facts.now.last_purge:
            await self._catch_up.forget()
            self.note_purge(seen.last_purge)
        self._current_at = asked_at

    def _halt(self, loss: str) -> None:
        self.loss = loss
        self._queue.set_halted(True)
        self._report(loss, AFTER_MISSING_HISTORY)
        self._lease.refuse(self._HALTED_ERRNO)

    def _report(self, problem: str | None, hint: str | None = None) -> None:
        if problem != self._queue.problem:
            log.warning("%s", problem or "The branch can be used again.")
        self._queue.problem, self._queue.hint = problem, hint
        if not problem and self._queue.readable == self._queue.head:
            self._state.gate.note_progress()

    async def _keep_beating(self) -> None:
        while True:
            await trio.sleep(max(self.membership.beat_due_in(), CONTENDED))
            await self._beat()

    async def _beat(self) -> None:
        """Sends the heartbeat that keeps the mount a member, if it is due."""
        membership = self.membership
        if membership.beat_due_in() <= 0 and not self._queue.progress.rescue_branch:
            membership.settled = gc_roots.settled(self._state) or membership.settled
            self._facts.note(settled=membership.settled)
            try:
                # Shielded, since a heartbeat that arrived after the mount had left would make it a member again.
                with trio.CancelScope(deadline=trio.current_time() + leases.BEAT_SECONDS, shield=True):
                    await self._bridge.run(membership.beat())
            except PgfsError:
                await trio.sleep(self._HEARTBEAT_RETRY_SECONDS)
