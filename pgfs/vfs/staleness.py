"""Handles the time between a swap and the kernel's hearing of it.

Until the notices have arrived, the kernel builds requests on names and sizes of the old tree. Such a request gets
ESTALE, which makes the kernel look the path up again and retry. It retries only once, so no request may get it twice.
"""

import errno
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import trio

from pgfs.model.operations import Attributes
from pgfs.vfs.gate import NotYet, refusal
from pgfs.vfs.inode_table import InodeTable, KnownInode, Place
from pgfs.vfs.lease import Lease
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

_LATE_OPEN_SECONDS, _TELLING_SECONDS = 5, 2
_RETRY_SECONDS, _RETRY_SECONDS_AFTER_LOOKUP = 1, 0.1


class Notices(NamedTuple):
    """The names and inodes that the kernel must drop from its caches after a swap."""

    names: Collection[Place] = ()
    parents: Collection[int] = ()
    """The directories of the changed inodes. Taking their locks waits for lookup replies that are under way."""
    inodes: Collection[int] = ()
    moved_directories: Collection[int] = ()


class Staleness:
    """Holds each swap's notices from begin() to settle(). On a shared branch, several swaps can overlap."""

    def __init__(self, known: InodeTable, lease: Lease, recovery: RecoveryLog) -> None:
        self._known, self._lease = known.by_inode, lease
        self.is_probing = self.drops_absences = False
        """Whether the kernel's notices work as they should. Until that is known, they are taken not to."""
        self.unsettled = 0
        self._untold: RecoveryTable[Notices] = recovery.table("notices", Notices)
        """By id()."""
        self.inodes: Counter[int] = Counter()
        self._names: Counter[Place] = Counter()
        self._looked_up: dict[Place, set[int]] = {}
        """The threads that have seen the new tree."""
        self._being_listed: set[int] = set()
        """Open directories. A listing from before the swap may still reach the kernel, and bring back an old name."""
        self.handles: RecoveryTable[int] = recovery.table("racing handles", int)
        """The handles that were opened before a rollback on files that it changed, each with its inode."""
        self.written_late: set[int] = set()
        self._retries: dict[int, tuple[float, Place | None]] = {}
        """For each thread that got ESTALE: until when its retry is expected, and a name that must exist for it."""
        self._readers: dict[int, float] = {}
        """The same for threads that only open to read. The lease is not kept for those."""
        self._settled = trio.Event()

    def inherited(self, being_listed: set[int]) -> list[Notices]:
        """Begins the notices that the previous daemon had not sent. Call it before any other method."""
        untold = list(self._untold.values())
        for key in list(self._untold):
            self._untold.remove(key)
        for notices in untold:
            self.begin(notices, being_listed)
        return untold

    def begin(self, notices: Notices, being_listed: set[int]) -> None:
        self.unsettled += 1
        self._untold.put(id(notices), notices)
        self.inodes.update(notices.inodes)
        self._names.update(notices.names)
        self._being_listed |= being_listed
        now = time.monotonic()
        for inode in notices.inodes:
            if known := self._known.get(inode):
                known.swapped_at = now
        self._known.touched.update(notices.inodes)
        for place in notices.names if self._looked_up else ():
            self._looked_up.pop(place, None)

    def settle(self, notices: Notices) -> list[int]:
        """Call when the notices have been sent. Returns the inodes that were written meanwhile, and need another."""
        self.unsettled -= 1
        self._untold.remove(id(notices))
        self.inodes -= Counter(notices.inodes)
        self._names -= Counter(notices.names)
        self._looked_up = {place: threads for place, threads in self._looked_up.items() if place in self._names}
        for number in [number for number, inode in self.handles.items() if inode not in self.inodes]:
            self.handles.remove(number)
        if not self.unsettled:
            self._being_listed.clear()
        now = time.monotonic()
        for inode in notices.inodes:
            if known := self._known.get(inode):
                known.told_at = now
                if known.earlier_pages_end and inode not in self.inodes:
                    known.earlier_pages_end = 0
                    self._known.touch(inode)
        self._settled.set()
        self._settled = trio.Event()
        written_late, self.written_late = self.written_late, set()
        return list(written_late)

    async def told_of(self, notices: Notices) -> None:
        while id(notices) in self._untold:
            await self._settled.wait()

    def note_lookup(self, thread: int, place: Place, inode: int | None) -> None:
        if self.unsettled and place in self._names and place[0] not in self._being_listed:
            self._looked_up.setdefault(place, set()).add(thread)
        if self._retries and (retry := self._retries.pop(thread, None)):
            if inode is not None and (known := self._known.get(inode)) and known.found_by is not None:
                known.found_by.add(thread)
            if inode is not None or place != retry[1]:
                until = time.monotonic() + _RETRY_SECONDS_AFTER_LOOKUP
                self._retries[thread] = (until if place in self._names else max(until, retry[0]), retry[1])

    def require_current(self, thread: int, *places: Place, needed: Place | None = None) -> None:
        """The kernel decided on this request from names that may be stale. ESTALE makes it look again, once."""
        if self.unsettled:
            # The request holds these directories' locks, so earlier listings have landed.
            self._being_listed.difference_update(directory for directory, _ in places)
            if any(place in self._names and thread not in self._looked_up.get(place, ()) for place in places):
                raise self._send_back(thread, needed)
        if self._readers:
            self._readers.pop(thread, None)
        if self._retries:
            self._retries.pop(thread, None)

    def require_unswapped(self, thread: int, inode: int, attributes: Attributes) -> None:
        """The kernel may have found the file by a name that a swap has since taken from it."""
        if (known := self._known.get(inode)) and self.is_unsure(inode):
            if attributes.nlink == 0:
                raise self._send_back(thread, None)
            if known.found_by is not None and thread not in known.found_by:
                known.found_by.add(thread)
                raise self._send_back(thread, None)
        if self._retries:
            self._retries.pop(thread, None)

    def precedes_turn(self, inode: int) -> bool:
        """Whether the file was swapped before this mount got the lease, and the kernel may still have the old one."""
        known = self._known.get(inode)
        return bool(known and 0 < known.swapped_at < self._lease.granted_at and self.is_unsure(inode))

    def require_told(self, inode: int) -> None:
        """The lease is granted before the kernel is told, since a notice waits for the request that waits for it.

        An open holds no lock that a notice needs, so that is where a program is kept from reading the old file.
        """
        if inode in self.inodes and time.monotonic() < self._lease.granted_at + _TELLING_SECONDS:
            raise NotYet(self._next_settled)

    async def _next_settled(self) -> None:
        with trio.move_on_after(_RETRY_SECONDS_AFTER_LOOKUP):
            await self._settled.wait()

    def require_found_again(self, thread: int, inode: int, attributes: Attributes) -> None:
        """As require_unswapped(), for a reader. The kernel looks again only once, so its second find stands."""
        now, found_by = time.monotonic(), self._known[inode].found_by
        self._readers = {each: until for each, until in self._readers.items() if until > now}
        is_moved = found_by is not None and thread not in found_by
        if found_by is not None:
            found_by.add(thread)
        if not self._readers.pop(thread, None) and (is_moved or attributes.nlink == 0):
            self._readers[thread] = now + _LATE_OPEN_SECONDS
            raise refusal(errno.ESTALE)

    def is_unsure(self, inode: int) -> bool:
        """Whether an open may still arrive that the kernel began before the notice. Waiting for the lease delays it."""
        known: KnownInode | None = self._known.get(inode)
        if inode in self.inodes or not (known and known.told_at):
            return inode in self.inodes
        now, lease = time.monotonic(), self._lease
        began = lease.wanted_at if now < lease.granted_at + _LATE_OPEN_SECONDS else now
        return began < known.told_at + _LATE_OPEN_SECONDS

    def vanished(self, inode: int) -> OSError:
        return refusal(errno.ESTALE if inode in self.inodes else errno.ENOENT)

    def awaits_retry(self) -> bool:
        """Whether a retry is due. If another mount wrote now, that retry could get ESTALE again, and so fail."""
        now = time.monotonic()
        self._retries = {thread: retry for thread, retry in self._retries.items() if retry[0] > now}
        return bool(self._retries)

    def _send_back(self, thread: int, needed: Place | None) -> OSError:
        self.awaits_retry()
        self._retries[thread] = (time.monotonic() + _RETRY_SECONDS, needed)
        return refusal(errno.ESTALE)
