"""Fetches what the caches miss, from the last committed version."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

import trio

from pgfs.model.versions import View, advanced
from pgfs.store.bridge import Bridge
from pgfs.store.database import persist
from pgfs.store.trees import Trees
from pgfs.vfs.queue import Queue
from pgfs.vfs.waiting import Gate, NotYet

T = TypeVar("T")


class Loader:
    def __init__(self, bridge: Bridge, trees: Trees, view: View, queue: Queue, gate: Gate) -> None:
        self._bridge = bridge
        self._trees = trees
        self._view = view
        self._queue = queue
        self._gate = gate
        self._running: dict[Hashable, tuple[int, trio.Event]] = {}

    @property
    def view(self) -> View:
        return advanced(self._view, self._queue.readable)

    @property
    def settled(self) -> int:
        """Every load, running or still to come, sees the changes up to here. Later ones must stay in memory."""
        return min([self._queue.readable, *(version for version, _ in self._running.values())])

    def miss(
        self,
        key: Hashable,
        fetch: Callable[[Trees, View], Awaitable[T]],
        keep: Callable[[T, int], None],
        drain_first: bool = False,
    ) -> NotYet:
        """`keep` gets the result and the version that it is from. Misses with one key share a fetch."""

        async def load() -> None:
            if drain_first:
                await self._queue.drain()
            if running := self._running.get(key):
                return await running[1].wait()
            started_in, view, done = self._view, self.view, trio.Event()
            self._running[key] = (view[-1][1], done)
            try:
                result = await self._bridge.run(persist(lambda: fetch(self._trees, view)))
                self._gate.note_progress()
                if self._view is started_in:
                    keep(result, view[-1][1])
            finally:
                del self._running[key]
                done.set()
            return None

        return NotYet(load)

    def switch(self, view: View) -> None:
        """Loads that are still running will be thrown away."""
        self._view = view
