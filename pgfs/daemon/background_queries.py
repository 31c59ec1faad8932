"""Runs the daemon's own database work, such as journal entries, without making a request wait long for it."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import trio

from pgfs.errors import PgfsError, UnavailableError
from pgfs.store.pg.database import Database, persist
from pgfs.store.pg.trio_bridge import Bridge

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE_SECONDS = 3


class BackgroundQueries:
    def __init__(self, bridge: Bridge, database: Database, nursery: trio.Nursery) -> None:
        self._bridge, self.database, self._nursery = bridge, database, nursery

    async def query(self, work: Callable[[], Awaitable[T]], is_idempotent: bool = True) -> T:
        """Raises UnavailableError after a few seconds.

        Until then, it repeats idempotent work that an outage cuts off.
        """

        async def once() -> T:
            return await work()

        with trio.move_on_after(PATIENCE_SECONDS):
            return await self._bridge.run(persist(work) if is_idempotent else once())
        raise UnavailableError(f"The database has not answered for {PATIENCE_SECONDS} seconds.", "pgfs status")

    async def run_once(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """For work of any size. Only the daemon's timeout for each statement bounds it."""
        return await self._bridge.run(work())

    async def until_answered(self, work: Callable[[], Awaitable[T]]) -> T:
        """Repeats the work through an outage, for as long as the mount lasts."""
        return await self._bridge.run(persist(work))

    def start(self, work: Callable[[], Awaitable[object]]) -> trio.Event:
        """Runs the work as a task, and only logs a failure. The event is set when the work has ended."""
        over = trio.Event()

        async def run() -> None:
            try:
                await work()
            except PgfsError as error:
                log.warning("%s", error.cause)
            except Exception:
                log.exception("a background task failed")
            finally:
                over.set()

        try:
            self._nursery.start_soon(run)
        except RuntimeError:  # the mount is ending
            over.set()
        return over

    async def start_and_wait(self, work: Callable[[], Awaitable[object]]) -> None:
        """Waits a few seconds for the work, and then lets it go on in the background."""
        with trio.move_on_after(PATIENCE_SECONDS):
            await self.start(work).wait()
