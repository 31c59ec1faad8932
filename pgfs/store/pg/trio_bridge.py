"""asyncpg needs asyncio, and pyfuse3 needs trio. This is the one place where they meet."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from pgfs.errors import UnavailableError

T = TypeVar("T")


class Bridge:
    """An asyncio loop in a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="database", daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the work from synchronous code."""
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs the work in the background."""
        if sys.is_finalizing() or not self._thread.is_alive():  # nothing would ever run it
            work.close()
            raise UnavailableError(
                "This connection to the database belongs to a process that has forked, or is exiting.",
                "open the workspace again in this process",
            )
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the work from trio. Cancelling the caller cancels the work."""
        import trio  # commands use only call(), and should not pay for this import

        token, done = trio.lowlevel.current_trio_token(), trio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(wake)
        try:
            await done.wait()
            return future.result()
        finally:
            future.cancel()

    def cancel_all(self) -> None:
        async def finish() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:
                await asyncio.wait(others, timeout=2)

        self.call(finish())

    def close(self) -> None:
        self.cancel_all()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
