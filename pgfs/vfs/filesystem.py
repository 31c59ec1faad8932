"""Puts the handlers of one mount together, and answers the requests that concern all of it: fsync and statfs."""

import errno
import logging
from collections.abc import Callable, Collection

from pgfs.model.operations import Kind
from pgfs.vfs.directories import Directories
from pgfs.vfs.file_io import FileIo
from pgfs.vfs.gate import refusal
from pgfs.vfs.inode_numbers import FIRST_PAST
from pgfs.vfs.metadata import Metadata
from pgfs.vfs.namespace import Namespace
from pgfs.vfs.spool_sync import SpoolSync
from pgfs.vfs.staleness import Notices
from pgfs.vfs.state import MountState
from pgfs.vfs.swap_plan import Handover, TreeDifference

log = logging.getLogger(__name__)


class Filesystem:
    def __init__(self, state: MountState) -> None:
        self.state = state
        self.namespace = Namespace(state)
        self.directories = Directories(state)
        self.files = FileIo(state, self.namespace)
        self.metadata = Metadata(state, self.files)
        self.await_commit: Callable[[], None] = lambda: None
        """Blocks for a moment until the committer answers, unless another request arrives."""
        self.spool_sync: SpoolSync | None = None
        """Only if the spool is as safe a place as the database."""
        self.before_swap: Callable[[Collection[int], bool], None] = lambda *_: None
        """Called with the inodes that a swap may change, and whether it is a rollback."""
        self.on_swap: Callable[[TreeDifference, Handover, Notices, bool], None] = lambda *_: None
        """Called after each swap. The last argument says whether this mount made the change."""

    async def fsync(self, number: int) -> None:
        """Makes all earlier operations durable, not just one file's: the database always holds a prefix.

        In .pgfs it always waits for their commit. That is how a script waits for the database.
        """
        state, queue = self.state, self.state.queue
        rescues, handle = queue.rescues, state.handles.get(number)
        is_spooled = number < FIRST_PAST and self.spool_sync is not None and await self.spool_sync.attempt()
        if not (is_spooled or queue.is_halted or self.commit_at_once()):
            await state.gate.wait(queue.drain)
        if queue.progress.rescue_branch:  # by then it is known who else has to be told
            await state.gate.wait(queue.restarted)
        is_lost = state.fsync_errors.concern(
            number, *((handle.inode, handle.thread) if handle else state.directory_handles.get(number, (0, 0)))
        )
        if is_lost or queue.rescues != rescues or queue.is_halted or (handle and handle.is_cut_off):
            raise refusal(errno.EIO)

    def commit_at_once(self) -> bool:
        """Asks for a commit, blocks for a moment, and returns whether all is committed."""
        queue = self.state.queue
        if queue.progress.committed < queue.head and not self.state.gate.waiting:
            queue.request()
            self.await_commit()
        return queue.progress.committed >= queue.head

    def release(self, number: int) -> None:
        """Closes a handle. If it was written to, call MountState.finish_version() first."""
        self.state.handles.remove(number)
        if number in self.state.swapped_databases:
            self.state.swapped_databases.remove(number)

    def finish_versions(self, kind: Kind = "flush") -> None:
        """Logs a version of each file that has been written to and is still open."""
        try:
            for handle in self.state.handles.values():
                self.state.finish_version(handle, kind)
        except OSError as error:  # the writes themselves are in the log regardless
            log.warning("could not log the versions of open files: %s", error)

    async def space(self) -> tuple[int, int, int]:
        """The size of the quota or else of the spool's disk, its free bytes, and those that a write may use."""
        if (allowance := self.state.allowance) and allowance.is_due():
            await allowance.wait_briefly()
        disk = self.state.queue.disk.measure()
        usable = max(self.state.queue.usable_bytes(disk), 0)
        if allowance := self.state.allowance:
            return allowance.limit, allowance.room(), min(allowance.room(), usable)
        return disk.total, disk.free, usable
