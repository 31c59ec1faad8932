"""Runs requests, and makes them wait when they cannot run yet.

Every request is a plain function, so nothing can come between its checks and its effects. A request that lacks
something raises NotYet before it has changed anything. The gate waits for that thing, and calls the request again.
"""

import errno
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

import trio

from pgfs.model.measurements import CacheCounts

log = logging.getLogger(__name__)
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_SECONDS_WHILE_STALLED = 1


class NotYet(Exception):
    """The request has changed nothing, and can be tried again after awaiting `until()`."""

    def __init__(self, until: Callable[[], Awaitable[object]]) -> None:
        self.until = until


class Miss(NotYet):
    """A cache miss: the request needs something from the database."""


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


async def patiently(request: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs one of the daemon's own requests, even while the gate is closed. The caller must bound the wait."""
    while True:
        try:
            return request(*arguments)
        except NotYet as lack:
            until = lack.until
        await until()


class Gate:
    """Runs requests, holds them back during a swap, and bounds how long they wait."""

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self.guesses = 0
        """Loads that run in the background."""
        self.cache_counts = CacheCounts()
        self._stalled = False
        self._prolonged_until = 0.0
        self._waits: set[trio.CancelScope] = set()
        self._awaiting_idle = trio.lowlevel.ParkingLot()
        self._idlers = 0
        self.reopened: trio.Event | None = None
        """None while the gate is open."""

    def require_open(self) -> None:
        if self.reopened is not None:
            raise NotYet(self.reopened.wait)

    async def perform(self, request: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        def attempt() -> T:
            self.require_open()
            return request(*arguments)

        try:
            return attempt()
        except NotYet as lack:
            retrying = self.retry(attempt, lack)
        return await retrying

    async def retry(self, attempt: Callable[[], T], lack: NotYet) -> T:
        """Waits for what an attempt lacked, and makes further attempts."""
        deadline, has_missed = trio.current_time() + self._patience(), False
        try:
            while True:
                has_missed = has_missed or isinstance(lack, Miss)
                await self.wait(lack.with_traceback(None).until, deadline)
                try:
                    return attempt()
                except NotYet as again:
                    lack = again
        finally:
            if has_missed:
                self.cache_counts.misses += 1
            else:
                self.cache_counts.hits += 1

    async def wait(self, until: Callable[[], Awaitable[T]], deadline: float | None = None) -> T:
        bound = trio.move_on_at(max(deadline or trio.current_time() + self._patience(), self._prolonged_until))
        self._waits.add(bound)
        try:
            with bound:
                return await until()
        finally:
            self._waits.remove(bound)
            if not self._waits:
                self._awaiting_idle.unpark_all()
        if not self._stalled:
            log.error("the database has not answered for %s seconds; calls that need it fail", self.stall_seconds)
        self._stalled = True
        raise OSError(errno.EIO, f"the database has not answered for {self.stall_seconds} seconds")

    async def idle(self) -> None:
        """Returns once no request is waiting."""
        self._idlers += 1
        try:
            while self._waits:
                await self._awaiting_idle.park()
        finally:
            self._idlers -= 1

    def hurry(self, seconds: float) -> None:
        """Shortens the timeout, also for the requests that are waiting now."""
        self.stall_seconds, self._prolonged_until = min(self.stall_seconds, seconds), 0.0
        for bound in self._waits:
            bound.deadline = min(bound.deadline, trio.current_time() + seconds)

    def prolong(self) -> None:
        """Restarts the timeout of all waiting requests, since the work that they wait for is making progress."""
        self._prolonged_until = trio.current_time() + self.stall_seconds
        for bound in self._waits:
            bound.deadline = self._prolonged_until

    def note_progress(self) -> None:
        self._stalled = False

    @property
    def waiting(self) -> int:
        return len(self._waits) + self.guesses + self._idlers

    @contextmanager
    def closed(self) -> Iterator[None]:
        self.close()
        try:
            yield
        finally:
            self.open()

    def close(self) -> None:
        if self.reopened is None:
            self.reopened = trio.Event()

    def open(self) -> None:
        if self.reopened is not None:
            self.reopened.set()
            self.reopened = None

    def _patience(self) -> float:
        return _SECONDS_WHILE_STALLED if self._stalled else self.stall_seconds
