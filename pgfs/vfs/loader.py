"""Fetches what the caches miss, from the last committed version."""

import errno
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any, TypeVar

import trio

from pgfs.errors import PgfsError, ThinnedError
from pgfs.model.versions import View, advanced, tip_of
from pgfs.store.pg.database import persist
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.trees import Trees
from pgfs.vfs.gate import Gate, Miss, NotYet, refusal
from pgfs.vfs.queue import Queue

log = logging.getLogger(__name__)
T = TypeVar("T")

_GUESSES_AT_ONCE = 2
_CATCHING_UP_SECONDS, _FOLLOWING_SECONDS = 0.02, 1


class Loader:
    """Runs the queries for cache misses and prefetches. The result of a load that a swap overtakes is dropped."""

    def __init__(self, bridge: Bridge, trees: Trees, view: View, queue: Queue, gate: Gate) -> None:
        self._bridge = bridge
        self._trees = trees
        self._view = self._readable = view
        self._queue = queue
        self._gate = gate
        self.follows = False
        """Whether this mount follows a branch, so that its view moves on."""
        self._guessing: trio.Nursery | None = None
        self._running: dict[Hashable, tuple[int, trio.Event]] = {}
        self._useful: set[trio.Event] = set()
        """The running loads that no swap has overtaken."""

    @property
    def view(self) -> View:
        if tip_of(self._readable) != self._queue.readable:
            self._readable = advanced(self._view, self._queue.readable)
        return self._readable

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
            if self._queue.is_halted:
                raise refusal(errno.EIO)
            if running := self._running.get(key):
                return await running[1].wait()
            return await self._start([key], lambda view: persist(lambda: fetch(self._trees, view)), keep)

        return Miss(load)

    def is_loading(self, key: Hashable) -> bool:
        return key in self._running

    def can_guess(self) -> bool:
        """Prefetches leave some connections free for cache misses."""
        return self._guessing is not None and self._gate.guesses < _GUESSES_AT_ONCE and not self._queue.is_halted

    def guess(
        self,
        keys: Sequence[Hashable],
        fetch: Callable[[Trees, View], Coroutine[Any, Any, T]],
        keep: Callable[[T, int], None],
    ) -> None:
        """Loads in the background what is not being loaded yet. A failure is left for a request to find."""

        async def attempt(load: Awaitable[None]) -> None:
            try:
                await load
            except PgfsError:
                pass
            except Exception:
                log.exception("loading ahead failed")
            finally:
                self._gate.guesses -= 1

        assert self._guessing
        self._gate.guesses += 1
        self._guessing.start_soon(attempt, self._start(keys, lambda view: fetch(self._trees, view), keep))

    async def run_guesses(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._guessing:
            task_status.started()
            try:
                await trio.sleep_forever()
            finally:
                self._guessing = None

    def _start(
        self, keys: Sequence[Hashable], fetch: Callable[[View], Coroutine[Any, Any, T]], keep: Callable[[T, int], None]
    ) -> Awaitable[None]:
        """The load counts as running at once."""
        started_in, view, done = self._view, self.view, trio.Event()
        self._running.update(dict.fromkeys(keys, (tip_of(view), done)))
        self._useful.add(done)

        async def finish() -> None:
            try:
                result = await self._bridge.run(fetch(view))
                self._gate.note_progress()
                if self._view is started_in:
                    keep(result, tip_of(view))
            except ThinnedError:
                # gc may have seen a later commit than this has. Then the request asks again.
                is_latest = tip_of(view) == self._queue.head and self._view is started_in
                if not self.follows or (is_latest and await self._is_still(view)):
                    raise
                await trio.sleep(_CATCHING_UP_SECONDS)
            finally:
                for key in keys:
                    del self._running[key]
                self._useful.discard(done)
                done.set()

        return finish()

    async def _is_still(self, view: View) -> bool:
        if not self._queue.lease.is_held:
            await trio.sleep(_FOLLOWING_SECONDS)
        return self.view == view

    async def finish_running(self) -> None:
        """Call before a swap. If swaps came faster than a load, that load would otherwise never be kept."""
        for done in list(self._useful):
            await done.wait()

    def switch(self, view: View) -> None:
        """Loads that are still running will be thrown away."""
        self._view = self._readable = view
        self._useful.clear()
