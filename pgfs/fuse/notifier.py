"""Starts the notifier process, and has it invalidate the kernel's caches and raise events for file watchers."""

import contextlib
import logging
import marshal
import os
import struct
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import trio

from pgfs.errors import PgfsError
from pgfs.fuse import raw_requests
from pgfs.fuse.event_calls import Spot
from pgfs.model.limits import MAX_NAME_BYTES
from pgfs.model.operations import ROOT
from pgfs.vfs.inode_table import Place

log = logging.getLogger(__name__)

PROBED_NAME = b"?" * (MAX_NAME_BYTES + 1)
"""No file can have it. During the probe, its absence is cached."""

_IMPOSSIBLE_NAME = b"/"
_ATTEMPTS = 3
_UNTOLD, _REMOUNT = "The kernel could not be told what changed", "unmount, and mount again"


class Notifier:
    """Each call returns when the kernel has acted. The mount must be served meanwhile."""

    def __init__(
        self,
        connection: Callable[[], int],
        lifeline: int,
        node: Callable[[int], int] = int,
        on_pid: Callable[[int | None], None] = lambda _: None,
    ) -> None:
        """`lifeline` ends when nobody will serve the mount again. `node` gives the kernel's number for an inode."""
        self._connection, self._lifeline, self._node = connection, lifeline, node
        self.on_pid = on_pid
        """Called with each new process's pid before its first task, and with None once the process has ended."""
        self._process: trio.Process | None = None
        self.turn, self._owes_reply = trio.Lock(), False

    async def invalidate(
        self, names: Iterable[Place] = (), parents: Iterable[int] = (), inodes: Iterable[int] = ()
    ) -> None:
        """Invalidating an inode first writes back its dirty pages.

        A notice for a name takes its directory's lock, so replies that are under way land before it.
        That is all that the notices for `parents` are for, and why names come before inodes.
        """
        tasks = [("name", self._node(directory), name) for directory, name in names]
        tasks += [("name", self._node(parent), _IMPOSSIBLE_NAME) for parent in parents]
        tasks += [("inode", self._node(inode), b"") for inode in inodes]
        if refused := await self._send(tasks):
            log.warning("the kernel refused %d of %d notices", refused, len(tasks))

    async def invalidate_under_lock(self, directories: Iterable[tuple[bytes, Iterable[Place]]]) -> None:
        """For a kernel that fails probe(). Give each directory's path with its names, those above it first."""
        tasks = []
        for path, names in directories:
            tasks += [("lock", 0, path), *(("name", self._node(directory), name) for directory, name in names)]
        await self._send(tasks)

    async def probe(self, top: bytes) -> bool:
        """Whether a notice drops a cached absence. Where it does not, it takes no lock for an uncached name either.

        Linux 6.19 to early 7.1 fail this. Distributions backport, so the version does not tell.
        """
        return not await self._send([("probe", ROOT, top + b"/" + PROBED_NAME)])

    async def prune(self, inodes: Sequence[int]) -> bool:
        """Has the kernel forget those that nothing uses. False if it is too old for that."""
        nodes = struct.pack(f"={len(inodes)}Q", *map(self._node, inodes))
        return not inodes or not await self._send([("prune", len(inodes), nodes)])

    async def simulate(self, call: str, top: bytes, spots: list[Spot], is_directory: bool) -> None:
        """Makes one event's system call. EventReplies must know this notifier's pid, or the call is real."""
        spots = [(path, self._node(directory), name) for path, directory, name in spots]
        await self._send([("event", 0, marshal.dumps((call, top, spots, is_directory)))])

    async def look_up(self, paths: Iterable[bytes]) -> None:
        await self._send([("path", 0, path) for path in paths])

    async def rest(self) -> None:
        """Ends the process to save its memory. The next call starts another."""
        async with self.turn:
            await self.close()

    async def close(self) -> None:
        if self._process and self._process.stdin and self._process.stdout:
            await self._process.stdin.aclose()
            await self._process.stdout.aclose()
            with trio.move_on_after(5):
                await self._process.wait()
                self.on_pid(None)
        self._process, self._owes_reply = None, False

    async def _send(self, tasks: list[tuple[str, int, bytes]]) -> int:
        """Returns how many the kernel refused."""
        if not tasks:
            return 0
        async with self.turn:
            return await self._exchange(tasks)

    async def _exchange(self, tasks: list[tuple[str, int, bytes]]) -> int:
        message = marshal.dumps(tasks)
        for _ in range(_ATTEMPTS):
            try:
                process = self._process = self._process or await self._start()
            except OSError as error:
                raise PgfsError(f"{_UNTOLD}: {error.strerror}.", _REMOUNT) from None
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                if self._owes_reply:  # to a call that was cancelled
                    await process.stdout.receive_some()
                self._owes_reply = True
                with trio.CancelScope(shield=True):
                    await process.stdin.send_all(struct.pack("=Q", len(message)) + message)
                reply, self._owes_reply = await process.stdout.receive_some(), False
                if reply:
                    return int(reply)
            await self.close()
        raise PgfsError(f"{_UNTOLD}.", _REMOUNT)

    async def _start(self) -> trio.Process:
        script = Path(__file__).with_name("notifier_process.py")
        # With a descriptor of its own, the requests that were read from the daemon's fail as soon as that is closed.
        try:
            connection = raw_requests.clone(self._connection())
        except OSError:
            connection = os.dup(self._connection())
        try:
            process = await trio.lowlevel.open_process(
                [sys.executable, "-I", "-S", str(script), str(connection), str(self._lifeline)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=(connection, self._lifeline),
                cwd="/", start_new_session=True,
            )  # fmt: skip
        finally:
            os.close(connection)
        self.on_pid(process.pid)
        return process
