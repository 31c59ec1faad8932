"""Returns a mount to its branch after its queue has gone to a rescue branch."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from pgfs.daemon.commit.committer import CommitPipeline
from pgfs.daemon.lease.catch_up import TreeUpdater
from pgfs.model.branches import Branch
from pgfs.store import workspaces
from pgfs.store.log import rescues, writers
from pgfs.store.log.leases import Membership
from pgfs.store.log.rescues import Rescued
from pgfs.store.log.writers import Writer
from pgfs.store.pg.database import Database
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)


class RescueRejoin:
    def __init__(
        self,
        branch: Branch,
        state: MountState,
        commits: CommitPipeline,
        catch_up: TreeUpdater,
        join: Callable[[], Coroutine[Any, Any, Writer]],
        bridge: Bridge,
        database: Database,
    ) -> None:
        self._branch, self._state = branch, state
        self._commits, self._catch_up, self._join = commits, catch_up, join
        self._bridge, self._database = bridge, database

    async def free_dead_writers(self) -> None:
        """Commits the spools of dead writers on this machine, whose operations belong before any later write."""
        await self._bridge.run(writers.free(self._database, self._branch))

    async def rejoin(self) -> Membership:
        """Joins the branch as a new writer, and swaps to its head. After a failure, call it again."""
        state, run, database = self._state, self._bridge.run, self._database
        await state.queue.drain()
        await self._commits.finish()
        rescued = await run(rescues.of_writer(database, self._branch.workspace_id, self._commits.writer.id))
        assert rescued
        writer = await run(self._join())

        def start_again() -> None:
            note_rescue(state, rescued)
            state.queue.restart(writer.spool)
            self._commits.replace(writer)

        try:
            await self._catch_up.move_to(await run(workspaces.head(database, self._branch)), rescued.head, start_again)
        finally:
            if self._commits.writer is not writer:
                writer.let_go()
        return writer.membership


def note_rescue(state: MountState, rescued: Rescued) -> None:
    """Makes fsync fail for programs whose writes went to the rescue branch, and their next writes to those files."""
    log.warning("the queued writes went to rescue branch %s; the mount goes on", rescued.branch)
    state.queue.last_rescue = rescued.branch
    for handle in state.handles.values():
        if handle.inode in rescued.inodes and handle.can_write:
            handle.is_cut_off, handle.written = True, False
            state.handles.touch(handle.number)
    state.fsync_errors.note([*state.handles, *state.directory_handles], rescued.inodes, rescued.pids)
