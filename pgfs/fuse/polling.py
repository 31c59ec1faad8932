"""Stands in for the name `trio` inside pyfuse3, as pyfuse3's own asyncio support does.

pyfuse3 passes through the scheduler several times for each request, and sleeps between any two.
Here one worker answers request after request without yielding, and polls briefly before it sleeps.
Another worker takes over only while that one waits for something.
"""

import os
import select
import time
from collections.abc import Callable
from types import SimpleNamespace

import trio

from pgfs.fuse.reply_flags import ReplyFlags
from pgfs.vfs.gate import Gate

_SPIN_SECONDS = 0.0002
IDLE_WORKERS = 8
_TURN_SECONDS, _SHORT_TURN_SECONDS = 0.008, 0.001  # then other tasks get theirs; sooner if any is waiting


class _NoLock:
    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        pass


class Poller:
    def __init__(self, gate: Gate, on_answered: Callable[[], None], inherited: int | None) -> None:
        """With an `inherited` connection, libfuse's own descriptor has just one request, and then makes way for it."""
        self._gate, self._on_answered, self._inherited = gate, on_answered, inherited
        self._has_offered_init = False
        self.descriptor = inherited
        self.connected = trio.Event()
        self._poll = select.poll()
        self._replies: ReplyFlags | None = None
        self._idle_workers = 0
        self._watched = False
        self._closing = False
        self._spare_workers = trio.lowlevel.ParkingLot()
        self._spare_is_awake = False
        self._turn_began = 0.0
        self._spin = _SPIN_SECONDS if len(os.sched_getaffinity(0)) > 1 else 0

    def as_trio(self) -> SimpleNamespace:
        lowlevel = SimpleNamespace(
            wait_readable=self._wait_readable,
            notify_closing=self._notify_closing,
            current_task=trio.lowlevel.current_task,
            current_trio_token=trio.lowlevel.current_trio_token,
        )
        return SimpleNamespace(
            lowlevel=lowlevel,
            Lock=_NoLock,
            open_nursery=trio.open_nursery,
            ClosedResourceError=trio.ClosedResourceError,
        )

    def cache_listing(self, keeps_earlier: bool) -> None:
        """Call as opendir returns. Its worker replies and comes straight back here, unless too many are idle."""
        if self._replies and self._idle_workers <= IDLE_WORKERS and not self._closing:
            self._replies.cache_listing(keeps_earlier)

    def keep_modes_unmasked(self) -> None:
        """Call as init returns."""
        if self._replies:
            self._replies.keep_modes_unmasked()

    def close(self) -> None:
        if self._replies:
            self._replies.close()
            self._replies = None

    async def _wait_readable(self, descriptor: int) -> None:
        """Returns only straight after seeing a request: the read that follows would block without one."""
        if self._replies is None:
            if self._inherited is not None:
                if not self._has_offered_init:
                    self._has_offered_init = True
                    return
                os.dup2(self._inherited, descriptor, inheritable=False)
                os.close(self._inherited)
            self.descriptor, self._replies = descriptor, ReplyFlags(descriptor)
            self._poll.register(descriptor, select.POLLIN)
            self.connected.set()
        elif self._replies.flags:
            self._replies.pass_on()
        self._on_answered()
        self._idle_workers += 1
        try:
            while self._watched and not self._closing:
                await self._spare_workers.park()
                self._spare_is_awake = False
        except BaseException:
            self._idle_workers -= 1
            raise
        self._watched = True
        try:
            if self._closing:
                raise trio.ClosedResourceError
            poll, clock = self._poll.poll, time.perf_counter
            is_needed = self._gate.waiting
            if (now := clock()) > self._turn_began + (_SHORT_TURN_SECONDS if is_needed else _TURN_SECONDS):
                await trio.lowlevel.checkpoint()
                self._turn_began, is_needed = (now := clock()), self._gate.waiting
            spin_ends = 0 if is_needed else now + self._spin
            while not (events := poll(0)):
                if clock() > spin_ends:
                    await trio.lowlevel.wait_readable(descriptor)
                    self._turn_began = clock()
            if events[0][1] & select.POLLERR:  # unmounted
                self._notify_closing(descriptor)
                raise trio.ClosedResourceError
            self._on_answered()  # a worker that ends after its answer does not come back here
        finally:
            self._idle_workers -= 1
            self._watched = False
            if not self._spare_is_awake and self._spare_workers:
                self._spare_is_awake = True
                self._spare_workers.unpark()

    def _notify_closing(self, descriptor: int) -> None:
        self._closing = True
        self._spare_workers.unpark_all()
        trio.lowlevel.notify_closing(descriptor)
