"""The ordered, bounded queue of operations that are acknowledged and not yet committed."""

import errno
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from pgfs.config import MIB, Limits
from pgfs.model.measurements import LAG_BOUNDS, Histogram
from pgfs.model.mounts import Backlog
from pgfs.model.operations import Operation
from pgfs.model.progress import Progress
from pgfs.store.log.operation_clock import SKEW, SKEW_WHILE_SHARED, ClockReading, OperationClock
from pgfs.store.log.spool import SpoolWriter
from pgfs.store.private_server.disk_space import BYTES_PER_OPERATION, HomeDisk, Space
from pgfs.vfs.gate import NotYet, refusal
from pgfs.vfs.lease import Lease

BATCH_SECONDS = 0.08
_SHARED_SECONDS = 60
"""For this long after another mount's write, an operation's time is not allowed to fall below that write's."""
_BATCH_BYTES = 4 * MIB
# On its way an operation is in the spool, in the write-ahead log and in the tables, with their indexes.
_DISK_PER_BYTE = 3
_ATTEMPTS_ON_A_FULL_DISK = 3
_SPACE_CHECK_SECONDS, _SPACE_CHECK_BYTES = 0.1, 8 * MIB


class _TrailingWrites(NamedTuple):
    """The run of writes at the end of the queue. A batch that has earlier operations may end before it."""

    after: int
    bytes_before: int
    due: float


class Queue:
    """Numbers each operation, writes it to the spool, and asks the committer for batches.

    An operation is acknowledged only once it is in the spool. Operations are committed in order, so the database always
    holds a prefix of them.
    """

    def __init__(
        self, spool: Path | None, head: int, head_at: int, limits: Limits, request_commit: Callable[[int], None]
    ) -> None:
        """Without a spool it is read-only."""
        self.disk = HomeDisk()
        self.spool = SpoolWriter(spool, head_at) if spool else None
        self.lease = Lease(None if spool else errno.EROFS)
        self._limits = limits
        self._most_bytes, self._most_operations = limits.queue_mib * MIB, limits.queue_operations
        self._request_commit = request_commit
        self.head, self.head_at = head, head_at
        self._clock, self._shared_until = OperationClock(), 0.0
        self.readable, self.readable_at = head, head_at
        """The last version at which the database holds this mount's tree."""
        self.problem: str | None = None
        """Why writes cannot go on, for a cause other than the committer's, which is in `progress`."""
        self.hint: str | None = None
        self.is_halted = False
        """The database has lost this mount's tree, and may have given its versions to other work."""
        self.appended_at = self.changed_at = 0.0
        """`changed_at` also counts rollbacks, edits and other mounts' writes."""
        self._setbacks: list[tuple[int, int]] = []
        """The versions after which the clock was set back, with their times."""
        self.rescues = 0
        """How often it has started again after going to a rescue branch."""
        self.last_rescue: str | None = None
        self.progress = Progress(head)
        self._pending: deque[tuple[int, int, int, float]] = deque()  # version, time, bytes, when it was acknowledged
        self.commit_lag, self.committed_bytes = Histogram.up_to(LAG_BOUNDS), 0
        self._bytes = self._unrequested_bytes = 0
        self._requested = head
        self._due = 0.0
        """When a commit must be requested for the oldest operation that has none yet."""
        self._writing: _TrailingWrites | None = None
        self._was_write = False
        self._filled = trio.Event()
        self._progressed = trio.Event()
        self._released: trio.Event | None = None
        self._room, self._room_expires = 0, 0.0

    def require_writable(self) -> None:
        if not self.lease.is_held:
            raise self.lease.lack()

    def require_released(self) -> None:
        if self._released is not None:
            raise NotYet(self._released.wait)

    def append(self, operation: Operation, adds_data: bool, is_owed: bool = False) -> None:
        """Gives the operation its version and time. If this raises, the operation did not happen."""
        if not self.lease.is_held or self._released is not None:
            self.require_writable()
            self.require_released()
        assert self.spool
        now = time.monotonic()
        if not is_owed:
            if self._bytes >= self._most_bytes or len(self._pending) >= self._most_operations:
                raise refusal(errno.ENOSPC) if self.progress.no_room else NotYet(self.next_progress)
            if adds_data and self.progress.no_room:
                raise refusal(errno.ENOSPC)
            needed = len(operation.data) * _DISK_PER_BYTE + BYTES_PER_OPERATION
            self._room -= needed
            if self._room < 0 or now > self._room_expires:
                self._require_disk(needed, adds_data)
        operation.version = self.head + 1
        if at := self._clock.plain_time(self.head_at):
            operation.at = at
        else:
            self.stamp().apply(operation)
        try:
            size = self.spool.append(operation)
        except OSError as error:
            size = self._append_to_full_disk(self.spool, operation, error, may_make_room=is_owed or not adds_data)
        if self._requested >= self.head:
            self._due = trio.current_time() + BATCH_SECONDS
            self._filled.set()
        elif not operation.data:
            self._writing = None
        elif not self._was_write:
            self._writing = _TrailingWrites(self.head, self._unrequested_bytes, trio.current_time() + BATCH_SECONDS)
        self._was_write = bool(operation.data)
        if operation.at < self.head_at:
            self._setbacks.append((self.head, self.head_at))
        self.head, self.head_at = operation.version, operation.at
        self.appended_at = self.changed_at = now
        self._pending.append((self.head, self.head_at, size, now))
        self._bytes += size
        self._unrequested_bytes += size
        if self._unrequested_bytes >= _BATCH_BYTES:
            self._end_batch()

    def _append_to_full_disk(
        self, spool: SpoolWriter, operation: Operation, error: OSError, may_make_room: bool
    ) -> int:
        """Another program may have filled the disk since it was measured, and may take more."""
        self._room = 0
        for _ in range(_ATTEMPTS_ON_A_FULL_DISK * may_make_room):
            if error.errno != errno.ENOSPC:
                break
            self.disk.make_room()
            try:
                return spool.append(operation)
            except OSError as again:
                error = again
        raise error

    def stamp(self) -> ClockReading:
        """The time of the next operation."""
        is_shared = self._shared_until and time.monotonic() < self._shared_until
        return self._clock.stamp(self.head_at, SKEW_WHILE_SHARED if is_shared else SKEW)

    def latest_time(self, after: int) -> int:
        """Of the operations after a version; 0 if there are none."""
        return max((at for version, at in (*self._setbacks, (self.head, self.head_at)) if version > after), default=0)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes writers wait, while readers go on."""
        released = self._released = trio.Event()
        try:
            yield
        finally:
            self._released = None
            released.set()

    async def drain(self) -> None:
        """Returns when all that is in the queue now is committed, or the mount is halted."""
        wanted, rescues = self.head, self.rescues
        while self.progress.committed < wanted and rescues == self.rescues and not self.is_halted:
            await self.next_progress()

    def set_halted(self, is_halted: bool) -> None:
        if is_halted != self.is_halted:
            self.is_halted = is_halted
            self._announce()

    async def restarted(self) -> None:
        while self.progress.rescue_branch:
            await self._progressed.wait()

    async def send_batches(self) -> None:
        while True:
            await self._filled.wait()
            while self._requested < self.head:
                await trio.sleep_until(due := self._due)
                if due == self._due:
                    self._end_batch()
            self._filled = trio.Event()

    def _end_batch(self) -> None:
        """Leaves a file that is being written to the next batch: split between two, it would share fewer chunks."""
        if self._writing is None:
            self.request()
        else:
            (self._requested, sent, self._due), self._writing = self._writing, None
            self._unrequested_bytes -= sent
            self._request_commit(self._requested)

    def note(self, progress: Progress) -> None:
        # A new committer may see a rollback in the database before this mount has swapped to it.
        committed = min(max(progress.committed, self.progress.committed), self.head)
        rescue_branch = progress.rescue_branch or self.progress.rescue_branch
        self.progress = msgspec.structs.replace(progress, committed=committed, rescue_branch=rescue_branch)
        if rescue_branch:
            self.last_rescue = rescue_branch
            self.lease.drop()
        now = time.monotonic()
        while self._pending and self._pending[0][0] <= committed:
            version, at, size, acknowledged = self._pending.popleft()
            if not rescue_branch:
                self.readable, self.readable_at = version, at
            self._bytes -= size
            self.committed_bytes += size
            self.commit_lag.observe(now - acknowledged)
        if self.spool:
            self.spool.note_durable(committed)
        self._announce()

    def _announce(self) -> None:
        self._progressed.set()
        self._progressed = trio.Event()

    def restart(self, spool: Path) -> None:
        """Starts a new spool, once the old one has been committed to a rescue branch. Call continue_at() next."""
        self.close()
        self.spool = SpoolWriter(spool, self.head_at)
        self.rescues += 1
        self._announce()

    def suspend(self) -> None:
        """Until start(), nothing counts as committed: the last daemon's spool may still be waiting."""
        self.progress = Progress(0)

    def start(self, head: int, head_at: int) -> None:
        """Call once the mount has joined its workspace, and knows its version."""
        self.problem = self.hint = None
        self.continue_at(head, head_at)
        self._announce()

    def make_writable(self, spool: Path, request_commit: Callable[[int], None]) -> None:
        """For a queue that was made without a spool. Call after start()."""
        self.spool, self._request_commit = SpoolWriter(spool, self.head_at), request_commit
        self.lease.refused_with = None

    def continue_at(self, head: int, head_at: int, is_own: bool = True) -> None:
        """After a rollback, an edit or another mount's work, all of which find the queue empty."""
        self.head = self.readable = self._requested = head
        self.head_at = self.readable_at = head_at
        self.changed_at = time.monotonic()
        if not is_own:
            self._shared_until = time.monotonic() + _SHARED_SECONDS
        self._writing, self.progress = None, Progress(head)
        if self.spool:
            self.spool.resume(head_at)

    @property
    def appended_bytes(self) -> int:
        return self.committed_bytes + self._bytes

    def backlog(self) -> Backlog:
        seconds = time.monotonic() - self._pending[0][3] if self._pending else 0
        problem, hint = (self.problem, self.hint) if self.problem else (self.progress.problem, self.progress.hint)
        return Backlog(len(self._pending), self._bytes, round(seconds, 3), problem, self.last_rescue, hint)

    def usable_bytes(self, space: Space, adds_data: bool = True) -> int:
        """Deleting may use the reserve and the ballast, so that it works on a full disk."""
        promised = self._bytes * _DISK_PER_BYTE + len(self._pending) * BYTES_PER_OPERATION
        room = space.usable(self._limits.reserve_mib) if adds_data else space.spare()
        return room - promised

    def erase_spool(self) -> None:
        """For a purge: the spool's latest file still holds operations that are committed."""
        if self.spool and not self._pending:
            self.spool.erase()

    def close(self) -> None:
        if self.spool:
            self.spool.close()

    def _require_disk(self, needed: int, adds_data: bool) -> None:
        space = self.disk.measure()
        self._room = min(self.usable_bytes(space) - needed, _SPACE_CHECK_BYTES)
        self._room_expires = time.monotonic() + _SPACE_CHECK_SECONDS
        if self.usable_bytes(space, adds_data) < needed:
            raise (NotYet(self.drain) if self._pending and not self.progress.problem else refusal(errno.ENOSPC))

    async def next_progress(self) -> None:
        self.request()
        await self._progressed.wait()

    def request(self) -> None:
        if self._requested < self.head:
            self._requested, self._unrequested_bytes, self._writing = self.head, 0, None
            self._request_commit(self.head)
