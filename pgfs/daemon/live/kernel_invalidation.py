"""Makes the kernel drop the names, attributes and pages that a swap has made stale."""

import contextlib
import logging
import os
from itertools import chain
from pathlib import Path

import trio

from pgfs import config
from pgfs.errors import PgfsError
from pgfs.fuse.notifier import Notifier
from pgfs.model import clock
from pgfs.vfs.inode_table import Place
from pgfs.vfs.staleness import Notices
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)


class KernelInvalidation:
    def __init__(self, top: Path, state: MountState, notifier: Notifier) -> None:
        self._top, self._state, self.notifier = os.fsencode(top), state, notifier
        self._waiting: list[Notices] = []
        self._displaced: set[int] = set()
        self._filled, self._done = trio.Event(), trio.Event()
        self._last_done: trio.Event | None = None
        self._running = trio.CancelScope()
        self._unordered: list[Place] = []
        """Names in removed directories. A late reply may have overtaken their notices, so they are sent once more."""
        state.on_displaced = self._note_displaced

    async def probe(self) -> None:
        """Finds out whether this kernel drops a cached absence when told to. Call once the mount is served.

        The probe is a tenth of a mount's time, so a kernel that has passed it is trusted until the next boot.
        """
        stale, passed, boot = self._state.stale, config.home() / "kernel-probed", os.fsencode(clock.boot())
        with contextlib.suppress(OSError):
            stale.drops_absences = passed.read_bytes() == boot
        if stale.drops_absences:
            return
        stale.is_probing = True
        with contextlib.suppress(PgfsError):
            stale.drops_absences = await self.notifier.probe(self._top)
        stale.is_probing = False
        await self.notifier.rest()  # most mounts never need it again
        if stale.drops_absences:
            with contextlib.suppress(OSError):
                passed.write_bytes(boot)
        else:
            log.info("this kernel cannot be told to forget that a name is missing, so failed lookups are not cached")

    async def tell(self, *all_notices: Notices) -> None:
        """Returns when the kernel has acted on the notices."""
        names, parents, inodes, moved = ({*chain(*part)} for part in zip(*all_notices, strict=True))
        try:
            if not self._state.stale.drops_absences:
                names, parents = await self._tell_reachable(names, parents), set()
            await self.notifier.invalidate(names, parents, inodes)
        finally:
            written_late = [inode for notices in all_notices for inode in self._state.stale.settle(notices)]
        await self.notifier.invalidate(inodes=written_late)
        self._state.recovery.save()
        # getcwd fails inside a directory that moved, until its new name has been looked up.
        known = [inode for inode in moved if inode in self._state.known.by_inode]
        await self.notifier.look_up([self._top + await self._path(inode) for inode in known])

    async def _tell_reachable(self, names: set[Place], parents: set[int]) -> set[Place]:
        """For a kernel whose notices take no directory lock: the notifier takes the lock by the directory's path.

        Returns the names whose directories have no path any more.
        """
        by_directory: dict[int, list[Place]] = {directory: [] for directory in parents}
        for place in names:
            by_directory.setdefault(place[0], []).append(place)
        reachable = []
        for directory in list(by_directory):
            with contextlib.suppress(OSError, PgfsError):
                if (path := await self._state.gate.perform(self._path_if_linked, directory)) is not None:
                    reachable.append((self._top + path, by_directory.pop(directory)))
        await self.notifier.invalidate_under_lock(sorted(reachable))
        earlier, self._unordered = self._unordered, [*chain(*by_directory.values())]
        return {*self._unordered, *(place for place in earlier if place[0] in self._state.known.by_inode)}

    def _path_if_linked(self, directory: int) -> bytes | None:
        known = self._state.known.by_inode.get(directory)
        if not known or known.origins or known.is_purged or not self._state.tree.attributes(directory).nlink:
            return None
        return self._state.known.path(directory)

    def tell_soon(self, notices: Notices) -> None:
        """Leaves the notices to run().

        The lease loop cannot wait for them: they wait for requests that wait for the lease.
        """
        self._waiting.append(notices)
        self._last_done = self._done
        self._filled.set()

    async def told(self) -> None:
        """Waits until the kernel has had all the notices given to tell_soon() so far."""
        if self._last_done is not None:
            await self._last_done.wait()

    def stop(self) -> None:
        self._running.cancel()

    async def write_back_mapped_pages(self) -> None:
        """Makes the kernel write what programs have stored through shared mappings."""
        mappable = {handle.inode for handle in self._state.handles.values() if handle.may_be_mapped}
        await self.notifier.invalidate(inodes=mappable)

    async def run(self) -> None:
        with self._running:
            await self._tell_in_batches()

    async def _tell_in_batches(self) -> None:
        while True:
            await self._filled.wait()
            waiting, displaced, done = self._waiting, self._displaced, self._done
            self._waiting, self._displaced, self._filled, self._done = [], set(), trio.Event(), trio.Event()
            try:
                if waiting:
                    await self.tell(*waiting)
                await self.notifier.invalidate(inodes=displaced)
            except (PgfsError, OSError) as error:
                log.error("programs may see old files: %s", error)
            finally:
                done.set()

    async def _path(self, inode: int) -> bytes:
        try:
            return await self._state.gate.perform(self._state.known.path, inode)
        except OSError:  # the swap has happened, and must not be reported as failed
            return b"/"

    def _note_displaced(self, inode: int) -> None:
        """An append went to another offset than the kernel assumed, so the file's cached pages are wrong."""
        self._displaced.add(inode)
        self._filled.set()
