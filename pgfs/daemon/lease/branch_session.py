"""All that ties a mount of the present to its branch, put together."""

import contextlib
import uuid

import trio

from pgfs.daemon.commit import last_head
from pgfs.daemon.commit.committer import CommitPipeline
from pgfs.daemon.control import siblings
from pgfs.daemon.lease.catch_up import CatchUp
from pgfs.daemon.lease.lease_loop import LeaseLoop
from pgfs.daemon.lease.rescue_rejoin import RescueRejoin
from pgfs.daemon.registry import Record
from pgfs.daemon.subprocesses import Server
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.daemon.takeover.recovery import MountFacts
from pgfs.errors import PgfsError
from pgfs.model.clock import as_datetime
from pgfs.store.log import leases, writers
from pgfs.store.log.leases import LeaseState, Membership
from pgfs.store.pg.database import Database
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.workspaces import Head
from pgfs.vfs.filesystem import Filesystem

_LOOK_SECONDS = 3
_SIBLING_SECONDS = 2


class BranchSession:
    standing: LeaseState
    sharing: LeaseLoop

    def __init__(
        self,
        record: Record,
        server: Server,
        bridge: Bridge,
        database: Database,
        holder: HolderClient,
        facts: MountFacts,
    ) -> None:
        self._record, self._server, self._bridge, self._database = record, server, bridge, database
        self._holder, self._facts = holder, facts
        # Its own connection, so that neither long queries nor a dead one cost it the lease.
        self._lookout = Database(server.dsn(), _LOOK_SECONDS, size=1, plans_once=True)
        self._place = f"the mount at {record.path}"
        self.writing: CommitPipeline | None = None
        self._reader = uuid.uuid4()

    async def join(self) -> None:
        """Takes the lease if it is free. After a failure, call it again, or abandon()."""
        record, run = self._record, self._bridge.run
        if record.read_only:
            place = writers.on_this_machine(self._place)
            self._membership = Membership(self._lookout, record.branch, self._reader, place, record.identity, False)
            self._membership.settled = self._facts.now.settled
            with contextlib.suppress(PgfsError):  # a replica takes no writes
                await run(self._membership.join())
        else:
            self.writing = self.writing or CommitPipeline(
                self._server, await run(self._new_writer()), self._holder, self._facts
            )
            self._membership = self.writing.writer.membership
        standing = await run(self._membership.look())
        if standing.is_deleted:
            raise PgfsError(f"{record.branch} was deleted.", "pgfs branches")
        if self._membership.may_claim(standing) and await run(self._membership.claim(standing)):
            standing = await run(self._membership.look())
        self.standing = standing

    async def has_history(self, head: Head) -> bool:
        return (await self._bridge.run(self._membership.look(head))).has_history

    @property
    def member(self) -> uuid.UUID:
        return self.writing.writer.id if self.writing else self._membership.id

    def abandon(self) -> None:
        with contextlib.suppress(PgfsError):
            if self.writing:
                self._bridge.call(writers.leave(self._database, self.writing.writer))

    def attach(self, filesystem: Filesystem, following: CatchUp) -> None:
        branch, state, bridge = self._record.branch, filesystem.state, self._bridge
        rejoining = None
        if self.writing:
            rejoining = RescueRejoin(branch, state, self.writing, following, self._new_writer, bridge, self._database)
        self._state, self.following = state, following
        self.sharing = LeaseLoop(
            branch, state, bridge, self._membership, self.standing, following, rejoining, self._facts
        )

    def start(self, nursery: trio.Nursery) -> None:
        if self.writing:
            self.writing.start(nursery, self._state.note_progress, self._state.queue.last_rescue)
        nursery.start_soon(self.sharing.run)
        nursery.start_soon(self.rouse_siblings)  # or one that was alone would take a second to notice

    async def rouse_siblings(self) -> None:
        """So that a command's change shows in all of this machine's mounts when it returns."""
        if self.sharing.standing.has_company:
            record = self._record
            with trio.move_on_after(_SIBLING_SECONDS):
                await trio.to_thread.run_sync(siblings.rouse, record.branch, record.key, abandon_on_cancel=True)

    async def leave(self) -> None:
        await self.sharing.stop()
        self._state.gate.close()
        self._state.queue.close()
        if self.writing:
            await self.writing.finish()
        else:
            workspace = self._record.branch.workspace_id
            with trio.move_on_after(1), contextlib.suppress(PgfsError):
                await self._bridge.run(leases.leave(self._lookout, workspace, self._membership.id, writes=False))
        queue = self._state.queue
        if not (self._record.private or self.sharing.loss or queue.progress.rescue_branch):
            last_head.remember(self._record, queue.readable, as_datetime(queue.readable_at))
        await self._bridge.run(self._lookout.close())

    async def _new_writer(self) -> writers.Writer:
        writer = await writers.join(
            self._database, self._record.branch, self._place, self._record.identity, self._facts.now.settled
        )
        writer.membership.database = self._lookout
        return writer
