"""All that pgfs does behind pyfuse3's back. tests/libraries/test_pyfuse3.py checks each assumption made here.

- The request loop. pyfuse3 passes through trio's scheduler several times for each request, and sleeps between any two.
  `Poller` replaces the name `trio` inside pyfuse3, as pyfuse3's own asyncio support does. One worker then answers
  request after request without yielding, and another takes over only while that one waits for something.
- Flags that pyfuse3 cannot set in a reply. For that one reply, a pipe takes the place of the kernel's connection, and
  the reply is then passed on with the flags added.
- Serving a mount that another process made. libfuse serves nothing before the INIT request, which the kernel sends only
  once. So libfuse reads a made-up INIT from a socket, and the real connection then replaces that socket.
"""

import os
import select
import socket
import struct
from collections.abc import Awaitable, Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Protocol, cast

import pyfuse3
import trio

from pgfs.fuse.raw_requests import REQUEST_HEADER

_FLAGS = struct.Struct("=I")
_IN_OPEN_REPLY, _IN_INIT_REPLY = 24, 28  # where the flags are
_KEEP_CACHE, _CACHE_DIR = 1 << 1, 1 << 3
_DONT_MASK, _CACHE_SYMLINKS, _HANDLE_KILLPRIV_V2 = 1 << 6, 1 << 23, 1 << 28

_INIT_OPCODE, _READDIRPLUS, _MAX_PAGES = 26, 1 << 13, 1 << 22
_INIT_BODY = struct.pack("=4I", 7, 31, 0, _READDIRPLUS | _MAX_PAGES)  # the capabilities that libfuse depends on
_INIT = REQUEST_HEADER.pack(REQUEST_HEADER.size + len(_INIT_BODY), _INIT_OPCODE, 2, 0, 0, 0, 0, 0) + _INIT_BODY

_SPIN_SECONDS = 0.0002  # waking up from a sleep costs more than most requests do
_BLOCKING_MILLISECONDS = 1  # and so does a pass through trio's scheduler
_LOAD_SECONDS = 0.001
_IDLE_WORKERS, _MAX_WORKERS = 8, 4096
_TURN_SECONDS, _SHORT_TURN_SECONDS = 0.008, 0.001  # then other tasks get a turn; sooner if any is waiting


class ReplyFlags:
    """Diverts one reply. Call a method as its handler returns; nothing else may use the descriptor until pass_on()."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._connection = os.dup(descriptor)
        self._reading, self._writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._offset = self.flags = 0
        """Of the reply that is being diverted, if any."""

    def cache_listing(self, keeps_earlier: bool) -> None:
        """For opendir: lets the kernel cache the listing, which halves the requests of a directory walk."""
        self._divert(_IN_OPEN_REPLY, _CACHE_DIR | _KEEP_CACHE * keeps_earlier)

    def ask_for_features(self) -> None:
        """For init. A kernel ignores the flags that it does not know.

        - The umask is left to pgfs. The kernel would apply it even where a default ACL overrides it.
        - The kernel caches the targets of symlinks.
        - Dropping privileges is left to pgfs, so the kernel need not ask for a file's capabilities before each write.
        """
        self._divert(_IN_INIT_REPLY, _DONT_MASK | _CACHE_SYMLINKS | _HANDLE_KILLPRIV_V2)

    def pass_on(self) -> None:
        reply = bytearray(os.read(self._reading, 256))
        _FLAGS.pack_into(reply, self._offset, _FLAGS.unpack_from(reply, self._offset)[0] | self.flags)
        try:
            os.write(self._connection, reply)
        except OSError:  # the caller was killed, or the mount is gone
            pass
        finally:
            self.flags = 0
            os.dup2(self._connection, self._descriptor, inheritable=False)

    def close(self) -> None:
        for descriptor in (self._connection, self._reading, self._writing):
            os.close(descriptor)

    def _divert(self, offset: int, flags: int) -> None:
        self._offset, self.flags = offset, flags
        os.dup2(self._writing, self._descriptor, inheritable=False)


class HasWaiters(Protocol):
    @property
    def waiting(self) -> int:
        """How many requests and loads need the scheduler to get on."""


class _Processors:
    """Tells whether the daemon can spin without making another program wait for a processor."""

    def __init__(self) -> None:
        self._load = os.open("/proc/loadavg", os.O_RDONLY)
        self._count = (os.cpu_count() or 0) if len(os.sched_getaffinity(0)) > 1 else 0
        self.has_spare, self.expires = False, 0.0

    def look(self, now: float) -> None:
        running = int(os.pread(self._load, 128, 0).split()[3].partition(b"/")[0])
        self.has_spare, self.expires = running <= self._count, now + _LOAD_SECONDS


class _Finished:
    """Awaiting it costs no Python frame."""

    __await__ = ().__iter__


_FINISHED = cast(Awaitable[None], _Finished())


class _NoLock:
    def __aenter__(self) -> Awaitable[None]:
        return _FINISHED

    def __aexit__(self, kind: object, error: object, traceback: object) -> Awaitable[None]:
        return _FINISHED


class Poller:
    """Decides when pyfuse3's workers read a request. Only one of them sleeps on the connection at a time."""

    def __init__(self, gate: HasWaiters, on_answered: Callable[[], None], inherited: int | None) -> None:
        """`inherited` is the connection of an existing mount. `on_answered` runs once each reply is written."""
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
        self._alone_until = 0.0
        """Until then a worker may take the next request at once, since a spare one is awake or on its way."""
        self._request: list[tuple[int, int]] = []
        """What poll() gives when there is one."""
        self._processors = _Processors()

    def init(self, operations: pyfuse3.Operations, path: str, options: set[str]) -> None:
        """As pyfuse3.init(). With an inherited connection it mounts nothing."""
        if self._inherited is not None:
            self._feeder, fed = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._feeder.send(_INIT)
            path = f"/dev/fd/{fed.detach()}"
        pyfuse3.trio = self._as_trio()  # type: ignore[attr-defined]
        pyfuse3.init(operations, path, options)

    async def main(self) -> None:
        """As pyfuse3.main(). Each request that waits holds a worker."""
        await pyfuse3.main(_IDLE_WORKERS, _MAX_WORKERS)

    def _as_trio(self) -> SimpleNamespace:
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
        if self._replies and self._idle_workers <= _IDLE_WORKERS and not self._closing:
            self._replies.cache_listing(keeps_earlier)

    def ask_for_features(self) -> None:
        """Call as init returns."""
        if self._replies:
            self._replies.ask_for_features()

    def close(self) -> None:
        if self._replies:
            self._replies.close()
            self._replies = None

    def _wait_readable(self, descriptor: int) -> Awaitable[None]:
        """Ends only right after seeing a request, since libfuse's read that follows would block without one."""
        if self._replies is None:
            if self._inherited is not None and not self._has_offered_init:
                self._has_offered_init = True
                return _FINISHED
            self._connect(descriptor)
        elif self._replies.flags:
            self._replies.pass_on()
        self._on_answered()
        if (now := perf_counter()) > self._alone_until or self._gate.waiting:
            return self._watch(descriptor, has_polled=False)
        return _FINISHED if self._poll_briefly(now) == self._request else self._watch(descriptor, has_polled=True)

    def _connect(self, descriptor: int) -> None:
        if self._inherited is not None:
            os.dup2(self._inherited, descriptor, inheritable=False)
            os.close(self._inherited)
        self.descriptor, self._replies = descriptor, ReplyFlags(descriptor)
        self._poll.register(descriptor, select.POLLIN)
        self._request = [(descriptor, select.POLLIN)]
        self.connected.set()

    def _poll_briefly(self, now: float) -> list[tuple[int, int]]:
        poll = self._poll.poll
        if not self._processors.has_spare:
            return poll(_BLOCKING_MILLISECONDS)
        ends = now + _SPIN_SECONDS
        while not (events := poll(0)) and perf_counter() < ends:
            pass
        return events

    async def _watch(self, descriptor: int, has_polled: bool) -> None:
        """The way to a request that lets other tasks run."""
        self._alone_until = 0.0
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
            turn = _SHORT_TURN_SECONDS if self._gate.waiting else _TURN_SECONDS
            if (now := perf_counter()) > self._turn_began + turn:
                await trio.lowlevel.checkpoint()
                self._turn_began = now = perf_counter()
            events = self._poll.poll(0) if has_polled or self._gate.waiting else self._poll_briefly(now)
            while not events:
                await trio.lowlevel.wait_readable(descriptor)
                self._turn_began, events = perf_counter(), self._poll.poll(0)
            if now > self._processors.expires:
                self._processors.look(now)
            if events[0][1] & select.POLLERR:  # unmounted
                self._notify_closing(descriptor)
                raise trio.ClosedResourceError
            self._on_answered()  # a worker that ends after its answer does not come back here
            self._alone_until = self._processors.expires
        finally:
            self._idle_workers -= 1
            self._watched = False
            if not self._spare_is_awake and self._spare_workers:
                self._spare_is_awake = True
                self._spare_workers.unpark()

    def _notify_closing(self, descriptor: int) -> None:
        self._closing, self._alone_until = True, 0.0
        self._spare_workers.unpark_all()
        trio.lowlevel.notify_closing(descriptor)
