"""What the two kinds of mount that show a branch's present have in common."""

import contextlib
from abc import ABC, abstractmethod
from typing import NamedTuple

import trio
from msgspec.structs import replace

from pgfs.daemon.commit import last_head
from pgfs.daemon.control import protocol, siblings
from pgfs.daemon.control.server import Client
from pgfs.daemon.lease.branch_follower import BranchFollower
from pgfs.daemon.lease.rescue_rejoin import note_rescue
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.mount.kind import MountKind
from pgfs.errors import PgfsError
from pgfs.model.clock import as_datetime, as_microseconds
from pgfs.model.measurements import Measurements
from pgfs.model.versions import View
from pgfs.store.log import rescues
from pgfs.store.log.leases import LeaseState, Membership
from pgfs.store.log.rescues import Rescued
from pgfs.store.pg.database import Database
from pgfs.store.workspaces import Head

_CATCH_UP_SECONDS, _SIBLING_SECONDS = 1, 2


def place_of(core: MountCore) -> str:
    """How other members of the branch name this one."""
    return f"the mount at {core.record.path}"


class StartingPoint(NamedTuple):
    """The tree that a daemon begins with: the branch's head, or after a takeover the tree that the kernel has."""

    lease: LeaseState
    head: int
    head_at: int
    view: View
    rescued: Rescued | None
    """Set if the last daemon's queue has gone to a rescue branch."""

    def show(self, core: MountCore) -> None:
        if self.rescued:
            note_rescue(core.state, self.rescued)
        core.state.queue.start(self.head, self.head_at)
        core.state.loader.switch(self.view)


async def find_starting_point(core: MountCore, membership: Membership) -> StartingPoint:
    """Also takes the lease, if it is free and the member writes. After an outage, call it again."""
    branch, queue, run = core.record.branch, core.state.queue, core.bridge.run
    lease = await run(membership.look())
    if lease.is_deleted:
        raise PgfsError(f"{branch} was deleted.", "pgfs branches")
    if membership.may_claim(lease) and await run(membership.claim(lease)):
        lease = await run(membership.look())
    head, head_at, rescued = lease.head, as_microseconds(lease.head_at), None
    if core.is_takeover:  # it catches up with the head later, as after another mount's change
        head, head_at, last_writer = queue.head, queue.head_at, core.facts.now.writer
        if last_writer and (rescued := await run(rescues.of_writer(core.database, branch.workspace_id, last_writer))):
            head, head_at = rescued.head, as_microseconds(rescued.head_at)
        # A failover may have lost that tree. Find out before a waiting fsync takes it for committed.
        queue.set_halted(not (await run(membership.look(Head(head, as_datetime(head_at))))).has_history)
    return StartingPoint(lease, head, head_at, await run(core.trees.view(head)), rescued)


class BranchMount(MountKind, ABC):
    """A member of a branch, which follows the commits of the other members."""

    def __init__(self, core: MountCore, lease_database: Database, follower: BranchFollower) -> None:
        super().__init__(core)
        self._lease_database, self._follower = lease_database, follower

    @property
    def member(self) -> str:
        return str(self._follower.membership.id)

    @property
    def is_branch_deleted(self) -> bool:
        return self._follower.seen.is_deleted

    def measure(self) -> Measurements:
        return replace(super().measure(), share=self._follower.share())

    async def answer(self, request: protocol.Request, client: Client) -> object:
        if isinstance(request, protocol.CatchUp):
            with trio.move_on_after(_CATCH_UP_SECONDS):
                await self._follower.look()
                await self._core.invalidation.told()
        return await super().answer(request, client)

    def start(self) -> None:
        self._core.background.start_soon(self._follower.run)
        # A mount that was alone on the branch would take up to a second to notice this one.
        self._core.background.start_soon(self._update_siblings)

    async def catch_up_after_takeover(self) -> None:
        await self._follower.look()

    async def leave(self) -> None:
        core, queue = self._core, self._core.state.queue
        with contextlib.suppress(OSError):
            await core.state.gate.perform(core.filesystem.finish_versions, "close")
        await self._follower.stop()
        core.state.gate.close()
        queue.close()
        await self._end_membership()
        if not (core.record.private or self._follower.loss or queue.progress.rescue_branch):
            last_head.remember(core.record, queue.readable, as_datetime(queue.readable_at))
        await core.bridge.run(self._lease_database.close())

    @abstractmethod
    async def _end_membership(self) -> None: ...

    async def _update_siblings(self) -> None:
        """Makes this machine's other mounts of the branch catch up now."""
        if self._follower.seen.has_company:
            record = self._core.record
            with trio.move_on_after(_SIBLING_SECONDS):
                await trio.to_thread.run_sync(siblings.catch_up, record.branch, record.key, abandon_on_cancel=True)
