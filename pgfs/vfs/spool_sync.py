"""Answers an fsync by syncing the spool, which is enough when the database is on the same disk."""

import logging
from collections.abc import Callable
from time import perf_counter

import trio

from pgfs.config import MIB
from pgfs.vfs.gate import Gate
from pgfs.vfs.queue import Queue

log = logging.getLogger(__name__)

_BRIEF_SECONDS, _BRIEF_BYTES = 0.002, MIB // 2
"""A sync within both blocks the daemon, since a thread would add half again to its time."""
_SMALL_BYTES = 32 << 10


class SpoolSync:
    def __init__(self, queue: Queue, gate: Gate, promise: Callable[[int], None]) -> None:
        """`promise` has a version committed soon, even if the daemon freezes."""
        self._queue, self._gate, self._promise = queue, gate, promise
        self._turn = trio.Lock()
        self._synced_bytes = 0
        """The queue's `appended_bytes` at the last sync."""
        self._failed_bytes = 0
        """The same at the last failure. A second sync would hide the error, so those bytes need their commit."""
        self._is_slow = False

    async def attempt(self) -> bool:
        """Whether the whole queue is now on the disk. If not, the caller must wait for its commit."""
        queue, wanted = self._queue, self._queue.appended_bytes
        if not self._is_enough():
            return False
        unsynced = wanted - max(self._synced_bytes, queue.committed_bytes)
        if unsynced <= 0:
            return True
        self._promise(queue.head)
        if unsynced <= _SMALL_BYTES and queue.spool:
            queue.spool.pad()
        if self._is_slow or unsynced > _BRIEF_BYTES or self._turn.locked():
            await self._gate.wait(lambda: self._sync_in_thread(wanted))
        else:
            self._note(wanted, queue.head, self._sync())
        return self._is_enough()

    def _is_enough(self) -> bool:
        """Not if the queue could end up on a rescue branch, or has other trouble that fsync must report."""
        queue, progress = self._queue, self._queue.progress
        has_trouble = queue.problem or queue.is_halted or progress.problem or queue.committed_bytes < self._failed_bytes
        return queue.lease.is_held and not queue.lease.is_shared and not has_trouble

    async def _sync_in_thread(self, wanted: int) -> None:
        async with self._turn:
            if self._synced_bytes < wanted:  # or one sync has served several programs
                appended, head = self._queue.appended_bytes, self._queue.head
                self._note(appended, head, await trio.to_thread.run_sync(self._sync))

    def _sync(self) -> bool:
        assert self._queue.spool
        began = perf_counter()
        try:
            self._queue.spool.sync()
        except OSError as error:
            log.warning("the spool could not be synced: %s", error)
            return False
        self._is_slow = perf_counter() - began > _BRIEF_SECONDS
        return True

    def _note(self, appended: int, head: int, is_synced: bool) -> None:
        assert self._queue.spool
        if is_synced:
            self._synced_bytes = appended
            self._queue.spool.note_durable(head)
        else:
            self._failed_bytes = self._queue.appended_bytes
            self._queue.spool.close()  # a replay would stop at this file's damage, so go on in a new one
