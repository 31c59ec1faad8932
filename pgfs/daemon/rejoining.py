"""Returns a mount to its branch after its queue has gone to a rescue branch."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from pgfs.daemon.following import Following
from pgfs.daemon.writing import Writing
from pgfs.model.reports import Branch
from pgfs.store import rescues, workspaces, writers
from pgfs.store.bridge import Bridge
from pgfs.store.database import Database
from pgfs.store.leases import Membership
from pgfs.store.writers import Writer
from pgfs.vfs.filesystem import Filesystem

log = logging.getLogger(__name__)


class Rejoining:
    def __init__(
        self,
        branch: Branch,
        filesystem: Filesystem,
        writing: Writing,
        following: Following,
        join: Callable[[], Coroutine[Any, Any, Writer]],
        bridge: Bridge,
        database: Database,
    ) -> None:
        self._branch, self._filesystem, self._state = branch, filesystem, filesystem.state
        self._writing, self._following, self._join = writing, following, join
        self._bridge, self._database = bridge, database

    async def free_dead_writers(self) -> None:
        """What one on this machine had queued belongs before any later write."""
        await self._bridge.run(writers.free(self._database, self._branch))

    async def rejoin(self) -> Membership:
        """After a failure, call it again."""
        state, run, database = self._state, self._bridge.run, self._database
        await state.queue.drain()
        await self._writing.finish()
        rescued = await run(rescues.of_writer(database, self._branch.workspace_id, self._writing.writer.id))
        writer = await run(self._join())

        def start_again() -> None:
            log.warning("what was queued is on branch %s; the mount goes on", state.queue.last_rescue)
            for handle in state.handles.values():
                if handle.inode in rescued.inodes and handle.can_write:
                    handle.is_cut_off, handle.written = True, False
            state.losses.note([*state.handles, *self._filesystem.directories.handles], rescued.inodes, rescued.pids)
            state.queue.restart(writer.spool)
            self._writing.replace(writer)

        try:
            await self._following.catch_up(
                await run(workspaces.head(database, self._branch)), rescued.head, start_again
            )
        finally:
            if self._writing.writer is not writer:
                writer.let_go()
        return writer.membership
