"""Tells the kernel what swaps have changed."""

import logging
import os
from itertools import chain
from pathlib import Path

import trio

from pgfs.errors import PgfsError
from pgfs.fuse.notifier import Notifier
from pgfs.vfs.staleness import Notices
from pgfs.vfs.state import State

log = logging.getLogger(__name__)


class Telling:
    def __init__(self, top: Path, state: State, notifier: Notifier) -> None:
        self._top, self._state, self.notifier = os.fsencode(top), state, notifier
        self._waiting: list[Notices] = []
        self._displaced: set[int] = set()
        self._filled, self._done = trio.Event(), trio.Event()
        self._last_done: trio.Event | None = None
        self._running = trio.CancelScope()
        state.on_displaced = self._note_displaced

    async def tell(self, *all_notices: Notices) -> None:
        names, parents, inodes, moved = ({*chain(*part)} for part in zip(*all_notices, strict=True))
        try:
            await self.notifier.invalidate(names, parents, inodes)
        finally:
            written_late = [inode for notices in all_notices for inode in self._state.stale.settle(notices)]
        await self.notifier.invalidate(inodes=written_late)
        # getcwd fails inside a directory that moved, until its new name has been looked up.
        known = [inode for inode in moved if inode in self._state.known.by_inode]
        await self.notifier.look_up([self._top + await self.path(inode) for inode in known])

    def tell_soon(self, notices: Notices) -> None:
        """A notice waits for the locks of requests, and those may be waiting for the lease."""
        self._waiting.append(notices)
        self._last_done = self._done
        self._filled.set()

    async def told(self) -> None:
        if self._last_done is not None:
            await self._last_done.wait()

    def stop(self) -> None:
        self._running.cancel()

    async def keep_telling(self) -> None:
        with self._running:
            await self._keep_telling()

    async def _keep_telling(self) -> None:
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

    async def path(self, inode: int) -> bytes:
        try:
            return await self._state.gate.perform(self._state.known.path, inode)
        except OSError:  # the swap has happened, and must not be reported as failed
            return b"/"

    def _note_displaced(self, inode: int) -> None:
        self._displaced.add(inode)
        self._filled.set()
