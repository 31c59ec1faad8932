"""A read-only mount that follows its branch."""

import contextlib
import uuid
from typing import Self

import trio

from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.lease.branch_follower import BranchFollower
from pgfs.daemon.lease.catch_up import TreeUpdater
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.daemon.mount.branch import BranchMount, StartingPoint, find_starting_point, place_of
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.mount.read_only_policy import ReadOnlyPolicy
from pgfs.errors import PgfsError
from pgfs.store.log import leases, writers
from pgfs.store.log.leases import Membership
from pgfs.vfs import inode_numbers

_LEAVING_SECONDS = 1


class FollowerMount(BranchMount):
    """It never takes the lease. It also works on a replica, where it cannot even record that it is a member."""

    _policy: ReadOnlyPolicy

    @classmethod
    async def join(cls, core: MountCore) -> Self:
        record, state, bridge, lease_database = core.record, core.state, core.bridge, core.connections.lease
        place = writers.on_this_machine(place_of(core))
        membership = Membership(lease_database, record.branch, uuid.uuid4(), place, record.identity, False)
        membership.settled = core.facts.now.settled

        async def enter() -> StartingPoint:
            with contextlib.suppress(PgfsError):  # a replica takes no writes
                await bridge.run(membership.join())
            return await find_starting_point(core, membership)

        await core.despite_outages(core.unlock_content)
        start = await core.despite_outages(enter)
        state.numbers.add(inode_numbers.UNSTORED)
        start.show(core)
        purges = PurgeInvalidation(record.branch, state, core.past.requests, bridge, core.database)
        catch_up = TreeUpdater(core.filesystem, core.invalidation, purges, core.planner, bridge, core.trees)
        follower = BranchFollower(record.branch, state, bridge, membership, start.lease, catch_up, core.facts)
        mount = cls(core, lease_database, follower)
        mount._policy = ReadOnlyPolicy(core)
        await core.despite_outages(mount._policy.load)
        return mount

    def start(self) -> None:
        super().start()
        self._core.background.start_soon(self._policy.follow)

    async def answer(self, request: protocol.Request, client: Client) -> object:
        if isinstance(request, protocol.Reload):
            await self._policy.load()
        return await super().answer(request, client)

    async def _end_membership(self) -> None:
        workspace, member = self._core.record.branch.workspace_id, self._follower.membership.id
        with trio.move_on_after(_LEAVING_SECONDS), contextlib.suppress(PgfsError):
            await self._core.bridge.run(leases.leave(self._lease_database, workspace, member, writes=False))
