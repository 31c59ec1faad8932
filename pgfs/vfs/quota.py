"""Holds a mount to its workspace's quota.

The stored size of an operation is known only after it is committed. So each operation counts at its full length against
an allowance, and when that is used up the workspace is measured again. Only a measurement can lead to a refusal.
"""

import errno
import time
from collections.abc import Awaitable, Callable

import trio

from pgfs.model.disk_usage import allowance
from pgfs.model.operations import Operation
from pgfs.vfs.gate import NotYet, refusal

_ROW_BYTES = 768
_FRESH_SECONDS, _REST_PER_MEASUREMENT = 1, 20
_BRIEF_SECONDS = 0.5
_EARLY_SHARE = 0.5  # of the allowance; a writer that is slow enough then never waits


class QuotaAllowance:
    def __init__(self, limit: int, measure: Callable[["QuotaAllowance"], trio.Event]) -> None:
        """`measure` starts a call of renew(), and gives the event of its end."""
        self.limit = limit
        self.stored: int | None = None
        self._measure = measure
        self._measuring: trio.Event | None = None
        self._granted = self._spent = 0
        self._expires = self._patient_until = 0.0

    def require(self) -> None:
        """Before an operation that adds data."""
        is_reached = self.stored is not None and self.stored >= self.limit
        if not is_reached and self._spent >= self._granted * _EARLY_SHARE:
            measuring = self._start()
            if self._spent >= self._granted:
                raise NotYet(measuring.wait)
        if self.is_due():
            raise NotYet(self.wait_briefly)
        if is_reached:
            raise refusal(errno.EDQUOT)

    def is_due(self) -> bool:
        """Measures again if the figure is old, as other writers and gc change it. Returns whether to wait for it."""
        if (now := time.monotonic()) <= self._expires:
            return False
        self._start()
        return now < self._patient_until

    def spend(self, operation: Operation) -> None:
        attributes = operation.attributes
        self._spent += _ROW_BYTES + len(operation.data) + 2 * len(operation.path) + len(attributes.target or b"")
        self._spent += sum(map(len, attributes.xattrs or ()))

    def room(self) -> int:
        return max(self.limit - (self.stored or 0) - self._spent, 0)

    async def renew(self, drain: Callable[[], Awaitable[None]], stored: Callable[[], Awaitable[int]]) -> None:
        counted = self._spent
        await drain()
        began = time.monotonic()
        self.stored = await stored()
        self._granted, self._spent = allowance(self.limit, self.stored), self._spent - counted
        now = time.monotonic()
        self._expires = now + max(_FRESH_SECONDS, _REST_PER_MEASUREMENT * (now - began))

    async def wait_briefly(self) -> None:
        assert self._measuring is not None
        with trio.move_on_after(max(self._patient_until - time.monotonic(), 0)):
            await self._measuring.wait()

    def _start(self) -> trio.Event:
        if self._measuring is None or self._measuring.is_set():
            self._measuring, self._patient_until = self._measure(self), time.monotonic() + _BRIEF_SECONDS
        return self._measuring
