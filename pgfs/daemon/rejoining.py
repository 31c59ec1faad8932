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
from pgfs.store.rescues import Rescued
from pgfs.store.writers import Writer
from pgfs.vfs.state import State

log = logging.getLogger(__name__)


class Rejoining:
    def __init__(
        self,
        branch: Branch,
        state: State,
        writing: Writing,
        following: Following,
        join: Callable[[], Coroutine[Any, Any, Writer]],
        bridge: Bridge,
        database: Database,
    ) -> None:
        self._branch, self._state = branch, state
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
        assert rescued
        writer = await run(self._join())

        def start_again() -> None:
            note_rescue(state, rescued)
            state.queue.restart(writer.spool)
            self._writing.replace(writer, rescued.branch)

        try:
            await self._following.catch_up(
                await run(workspaces.head(database, self._branch)), rescued.head, start_again
            )
        finally:
            if self._writing.writer is not writer:
                writer.let_go()
        return writer.membership


def note_rescue(state: State, rescued: Rescued) -> None:
    """Those who wrote what went to the rescue branch must not take it for committed, nor write on."""
    log.warning("what was queued is on branch %s; the mount goes on", rescued.branch)
    state.queue.last_rescue = rescued.branch
    for handle in state.handles.values():
        if handle.inode in rescued.inodes and handle.can_write:
            handle.is_cut_off, handle.written = True, False
            state.handles.touch(handle.number)
    state.losses.note([*state.handles, *state.directory_handles], rescued.inodes, rescued.pids)
