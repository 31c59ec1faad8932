"""Builds a mount's .pgfs directory, and gives it what the vfs lacks: the database, other mounts and processes."""

import logging
import os

import trio

from pgfs.config import Limits
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.past_commands import PastCommands
from pgfs.daemon.registry import Record
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import PgfsError
from pgfs.fuse.notifier import Notifier
from pgfs.model.limits import PAST_DIRECTORY
from pgfs.store.content.disk_cache import DiskCache
from pgfs.store.pg.database import Database
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.vfs.past.access import Access
from pgfs.vfs.past.control_files import ControlFiles
from pgfs.vfs.past.generated import GeneratedFiles, OpenFile
from pgfs.vfs.past.history_files import HistoryFiles
from pgfs.vfs.past.nodes import Node, Nodes
from pgfs.vfs.past.reader import PastReader
from pgfs.vfs.past.requests import Past
from pgfs.vfs.past.resolver import RefResolver
from pgfs.vfs.past.step_files import StepFiles
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

_THREADS = 4
_FORGETTING_SECONDS = 0.02


class PastDirectory:
    def __init__(
        self,
        record: Record,
        state: MountState,
        notifier: Notifier,
        holder: HolderClient,
        bridge: Bridge,
        database: Database,
        limits: Limits,
        cache: DiskCache | None,
    ) -> None:
        self._record, self._notifier = record, notifier
        self._threads = trio.CapacityLimiter(_THREADS)
        self._tidying = trio.CancelScope()
        source = PastReader(bridge, Trees(database, record.branch.workspace_id, cache=cache), state.gate, limits)
        queue = state.queue if record.writes else None
        resolver = RefResolver(source, database, record.branch, state.gate, queue, self._drain_other)
        recovery, branch, access = state.recovery, record.branch, Access(state, source)
        commands = self.commands = PastCommands(record, holder, recovery, database.key)
        files = recovery.table("generated files", OpenFile)
        nodes = Nodes(recovery.table("generated nodes", Node), max(files, default=0) + 1)
        history = HistoryFiles(nodes, source, resolver, access, database, branch)
        steps = StepFiles(nodes, source, resolver, access, commands, database, branch)
        control = ControlFiles(access, commands, recovery, record.writes)
        generated = GeneratedFiles(nodes, files, access, history, steps, control)
        self.requests = Past(source, resolver, generated, recovery, state.read_guard, state.reads)

    async def tidy(self) -> None:
        """Makes the kernel forget surplus past trees.

        A tree that a program is still inside is looked up again, so that getcwd works there.
        """
        notifier = self._notifier
        at = os.path.join(os.fsencode(self._record.path), PAST_DIRECTORY, b"at")
        with self._tidying:
            while True:
                surplus, nameless = await self.requests.trees.next_untidy()
                try:
                    await notifier.invalidate(surplus)
                    await trio.sleep(_FORGETTING_SECONDS)
                    await notifier.look_up([os.path.join(at, s.lasting_place[1]) for s in nameless if s.lookups])
                except (PgfsError, OSError) as error:
                    log.warning("could not tidy %s: %s", PAST_DIRECTORY.decode(), error)

    async def close(self) -> None:
        self._tidying.cancel()
        await trio.lowlevel.checkpoint()
        await self._notifier.close()

    async def _drain_other(self, branch: int) -> None:
        """Has this machine's mounts of another branch commit, so that a ref to it shows their latest writes."""
        workspace = self._record.branch.workspace_key

        def drain() -> None:
            for record in registry.records():
                is_writer = record.writes and (record.branch.workspace_key, record.branch.id) == (workspace, branch)
                if is_writer and (daemon := Daemon.reach(record)):
                    daemon.ask_if_running(protocol.Drain(), type(None))

        await trio.to_thread.run_sync(drain, abandon_on_cancel=True, limiter=self._threads)
