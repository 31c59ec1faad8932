"""The parts that every mount has."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import trio

from pgfs import processes
from pgfs.agents.attribution import Attribution
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.launch import MountSettings
from pgfs.daemon.live.kernel_invalidation import KernelInvalidation
from pgfs.daemon.live.node_handover import HandoverPlanner
from pgfs.daemon.live.open_files import OpenFiles
from pgfs.daemon.live.watchers import Watchers
from pgfs.daemon.mount.connections import Connections
from pgfs.daemon.past_directory import PastDirectory
from pgfs.daemon.takeover import recovery
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import UnavailableError
from pgfs.fuse.event_replies import EventReplies
from pgfs.fuse.notifier import Notifier
from pgfs.store import workspaces
from pgfs.store.content import keyring
from pgfs.store.content.disk_cache import DiskCache
from pgfs.store.pg.database import persist
from pgfs.store.trees import Trees
from pgfs.vfs import inode_numbers
from pgfs.vfs.callers import Callers
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.gate import Gate
from pgfs.vfs.loader import Loader
from pgfs.vfs.queue import Queue
from pgfs.vfs.recovery_log import RecoveryLog
from pgfs.vfs.state import MountState

log = logging.getLogger(__package__)
T = TypeVar("T")

_OUTAGE_SECONDS = 0.2


class MountCore:
    """All that answers the kernel, restored from the last daemon's recovery log if there is one.

    Building it must not wait for the database. A daemon that takes over during an outage can then serve at once, and
    a program's call fails after the usual timeout instead of hanging.
    """

    def __init__(
        self,
        settings: MountSettings,
        holder: HolderClient,
        connections: Connections,
        background: trio.Nursery,
        connection: Callable[[], int],
    ) -> None:
        """`connection` gives the descriptor of the kernel's connection, once the mount is served."""
        record, server, limits, branch = settings.record, settings.server, settings.limits, settings.record.branch
        self.record, self.server, self.limits = record, server, limits
        self.holder, self.background, self.connection = holder, background, connection
        self.is_takeover = recovery.CONNECTION in holder.inherited
        self.is_up = trio.Event()
        """Set when the mount has joined its workspace and lets requests through."""

        self.connections = connections
        bridge, database = self.bridge, self.database = connections.bridge, connections.main
        self.queries = BackgroundQueries(bridge, database, background)
        self.cache = DiskCache.of(database, branch, limits)
        self.trees = Trees(database, branch.workspace_id, cache=self.cache)

        self.attribution = Attribution(branch.workspace_uuid)
        recovered, gate = recovery.recovered(holder), Gate(limits.stall_seconds)
        queue = Queue(None, recovered.head, recovered.head_at, limits, lambda _: None)
        recovery_log = RecoveryLog(queue, recovered.tables, partial(holder.keep, recovery.RECOVERY_LOG))
        loader, numbers = Loader(bridge, self.trees, (), queue, gate), inode_numbers.InodeNumbers(self.reserve_inodes)
        state = self.state = MountState(gate, queue, loader, numbers, Callers(self.attribution), limits, recovery_log)
        facts = self.facts = recovery.MountFacts(recovery_log)
        facts.note(is_spool_too_long=recovered.is_withdrawn or facts.now.is_spool_too_long)
        queue.last_rescue, state.stale.drops_absences = facts.now.last_rescue, facts.now.drops_absences
        filesystem = self.filesystem = Filesystem(state)

        # The notifier is not shared with .pgfs: a notice there can wait for the database, and would delay a rollback.
        past_notifier = Notifier(connection, holder.lifeline)
        self.past = PastDirectory(record, state, past_notifier, holder, bridge, connections.past, limits, self.cache)
        self.notifier = Notifier(connection, holder.lifeline, state.nodes.node, self._note_notifier)
        self.invalidation = KernelInvalidation(record.path, state, self.notifier)
        self.event_replies = EventReplies(state)
        self.files = OpenFiles(filesystem, lambda: facts.now.device)
        self.planner = HandoverPlanner(state, self.files, bridge, database, branch.workspace_id)
        self.watchers = Watchers(
            record.path, filesystem, self.files, self.invalidation, self.event_replies, bridge, self.trees
        )
        for notices in state.stale.inherited(filesystem.directories.open_inodes()):
            self.invalidation.tell_soon(notices)
        recovery_log.rewrite()

    async def unlock_content(self) -> None:
        """Checks the workspace's encryption key, and opens the cache on disk."""
        await self.bridge.run(keyring.unlocked(self.database, self.record.branch.workspace_id))
        if self.cache:
            await self.bridge.run(self.cache.open(self.database))

    async def reserve_inodes(self) -> range:
        workspace = self.record.branch.workspace_id
        return await self.bridge.run(
            persist(lambda: workspaces.reserve_inodes(self.database, workspace, inode_numbers.BLOCK))
        )

    async def despite_outages(self, work: Callable[[], Awaitable[T]]) -> T:
        """A takeover repeats the work until the database answers, as programs use the mount. A new mount fails."""
        queue = self.state.queue
        while True:
            try:
                result = await work()
            except UnavailableError as error:
                if not self.is_takeover:
                    raise
                if error.cause != queue.problem:
                    log.warning("%s", error.cause)
                queue.problem, queue.hint = error.cause, error.hint
                await trio.sleep(_OUTAGE_SECONDS)
            else:
                queue.problem = queue.hint = None
                return result

    def disconnect(self) -> None:
        self.bridge.call(self.database.close())
        self.bridge.call(self.connections.past.close())

    def _note_notifier(self, pid: int | None) -> None:
        self.event_replies.expect(pid)
        self.facts.save(notifier=processes.birth_of(pid) if pid else None)
