"""Notes which files each step opens for reading, and keeps those notes until the daemon has stored them."""

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable

import trio

from pgfs.agents.attribution import Identity
from pgfs.model.limits import LAYER
from pgfs.vfs.callers import Callers, Credentials
from pgfs.vfs.gate import NotYet
from pgfs.vfs.handles import FOR_EXEC
from pgfs.vfs.inode_table import InodeTable
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

log = logging.getLogger(__name__)

NewRead = tuple[int, bytes, int]
"""A step, a path, and the inode that had that path."""

BATCH, MOST_PENDING = 20_000, 50_000
_REMEMBERED = 100_000
_ROOM_SECONDS = 3
_TRUSTED_SECONDS = 0.05
_IN_LAYER = LAYER.encode() + b"/"


def is_read(flags: int) -> bool:
    """Whether a program that opens a file with these flags can see its content."""
    return flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC


class ReadLog:
    """An open calls `unnoted` before it changes anything, and `note` once it has succeeded."""

    def __init__(self, callers: Callers, known: InodeTable, recovery: RecoveryLog) -> None:
        self._callers, self._known = callers, known
        self.is_on = False
        """False while no step has a process. An open then does not look at its caller."""
        self.pending: RecoveryTable[NewRead] = recovery.table("reads", NewRead)
        self._keys = itertools.count(max(self.pending, default=0) + 1)
        self._noted: set[tuple[int, bytes]] = set()
        """Only saves work: the database ignores a read that it has already."""
        self._settled: set[tuple[int | None, int]] = set()
        """Each (step, inode) that needs no note under its present path. This saves building that path."""
        self._readers: dict[int, Identity] = {}
        self._trusted_until = 0.0
        self.has_batch, self._has_room = trio.Event(), trio.Event()
        self._is_dropping = False

    def unnoted_file(self, credentials: Credentials, inode: int, flags: int) -> list[NewRead]:
        """As unnoted(), for a file of the present tree. A step that reads a file again and again pays little."""
        if (
            (reader := self._readers.get(credentials.pid))
            and (reader.caller.step, inode) in self._settled
            and not (reader.host or flags & FOR_EXEC)
            and time.monotonic() < self._trusted_until
        ):
            return []
        reads = self.unnoted(credentials, inode, flags, self._known.path)
        reader = self._readers.get(credentials.pid)
        if reader and is_read(flags) and not (reads or reader.host or self._is_dropping):
            if len(self._settled) >= _REMEMBERED:
                self._settled.clear()
            self._settled.add((reader.caller.step, inode))
        return reads

    def unnoted(
        self, credentials: Credentials, inode: int, flags: int, path_of: Callable[[int], bytes]
    ) -> list[NewRead]:
        """The reads that this open would add. May raise NotYet."""
        if not is_read(flags):
            return []
        reader = self._reader(credentials, flags)
        if not (reader.caller.step or reader.host):
            return []
        path = path_of(inode)
        fresh = [
            (step, path, inode)
            for step in reader.steps_of_read(credentials.pid, path)
            if (step, path) not in self._noted and not path.startswith(_IN_LAYER)
        ]
        if fresh and len(self.pending) >= MOST_PENDING:
            if self._is_dropping:
                return []
            raise NotYet(self._wait_for_room)
        return fresh

    def note(self, reads: list[NewRead]) -> None:
        if len(self._noted) >= _REMEMBERED:
            self._noted.clear()
        for read in reads:
            self._noted.add(read[:2])
            self.pending.put(next(self._keys), read)
        if len(self.pending) >= BATCH:
            self.has_batch.set()

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.pending.remove(key)
        self._has_room.set()
        self._has_room, self._is_dropping = trio.Event(), False
        if len(self.pending) < BATCH and self.has_batch.is_set():
            self.has_batch = trio.Event()

    def turn_off(self) -> None:
        self.is_on = False
        self._noted.clear()
        self.forget_paths()

    def forget_paths(self) -> None:
        """Call when files may have got other paths."""
        self._settled.clear()

    def forget_readers(self) -> None:
        """Call when a step begins, since a thread's identity may change with it."""
        self._readers.clear()

    def forget_purged(self) -> None:
        """After a purge, keeps only the reads of files that are known to have the same path still."""
        self._noted.clear()
        self.forget_paths()
        self.remove([key for key, (_, path, inode) in self.pending.items() if not self._has_path(inode, path)])

    def _has_path(self, inode: int, path: bytes) -> bool:
        try:
            return inode in self._known.by_inode and self._known.path(inode) == path
        except NotYet:
            return False

    def _reader(self, credentials: Credentials, flags: int) -> Identity:
        """Checking a thread's identity costs a third as much as its open. So a check is trusted for a moment."""
        if (now := time.monotonic()) > self._trusted_until:
            self._readers.clear()
            self._trusted_until = now + _TRUSTED_SECONDS
        thread = credentials.pid
        reader = self._readers.get(thread) or self._readers.setdefault(thread, self._callers.identity(credentials))
        if flags & FOR_EXEC:  # it is about to become another program
            del self._readers[thread]
        return reader

    async def _wait_for_room(self) -> None:
        """A program must be able to read during an outage, so after a short wait its reads go unrecorded."""
        with trio.move_on_after(_ROOM_SECONDS):
            await self._has_room.wait()
            return
        if not self._is_dropping:
            log.warning("%d reads wait for the database, so further reads are not recorded", len(self.pending))
        self._is_dropping = True
