"""Stands in for the name `trio` inside pyfuse3, as pyfuse3's own asyncio support does.

pyfuse3 passes through the scheduler several times for each request, and sleeps between any two.
Here one worker answers request after request without yielding, and polls briefly before it sleeps.
Another worker takes over only while that one waits for something.
"""

import os
import select
import time
from types import SimpleNamespace

import trio

from pgfs.vfs.waiting import Gate

_SPIN_SECONDS = 0.0002
_TURN_SECONDS = 0.002  # then timers and other tasks get theirs


class _NoLock:
    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        pass


class Poller:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.descriptor: int | None = None
        self._poll = select.poll()
        self._watched = False
        self._closing = False
        self._spare_workers = trio.lowlevel.ParkingLot()
        self._spare_is_awake = False
        self._turn_ends = 0.0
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

    async def _wait_readable(self, descriptor: int) -> None:
        if self.descriptor is None:
            self.descriptor = descriptor
            self._poll.register(descriptor, select.POLLIN)
        while self._watched and not self._closing:
            await self._spare_workers.park()
            self._spare_is_awake = False
        if self._closing:
            raise trio.ClosedResourceError
        self._watched = True
        try:
            await self._watch(descriptor)
        finally:
            self._watched = False
            if self._spare_workers and not self._spare_is_awake:
                self._spare_is_awake = True
                self._spare_workers.unpark()

    async def _watch(self, descriptor: int) -> None:
        """Returns only straight after seeing a request: the read that follows would block without one."""
        poll, clock = self._poll.poll, time.perf_counter
        if clock() > self._turn_ends:
            await trio.lowlevel.checkpoint()
            self._turn_ends = clock() + _TURN_SECONDS
        spin_ends = clock() + self._spin
        while not (events := poll(0)):
            if clock() > spin_ends or self._gate.waiting:
                await trio.lowlevel.wait_readable(descriptor)
                self._turn_ends = clock() + _TURN_SECONDS
        if events[0][1] & select.POLLERR:  # unmounted
            self._notify_closing(descriptor)
            raise trio.ClosedResourceError

    def _notify_closing(self, descriptor: int) -> None:
        self._closing = True
        self._spare_workers.unpark_all()
        trio.lowlevel.notify_closing(descriptor)
