"""Has the snapshots of attached databases taken, by a process of its own that stays while it is in use."""

import contextlib
import logging
import subprocess
from collections.abc import Mapping

import msgspec
import trio

from pgfs.daemon import subprocesses
from pgfs.daemon.background_queries import PATIENCE_SECONDS, BackgroundQueries
from pgfs.daemon.server_access import Server
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.databases import SNAPSHOT, Snapshots
from pgfs.model.limits import DATABASES
from pgfs.model.operations import ROOT
from pgfs.vfs.gate import patiently
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

PROCESS = "pgfs.jobs.snapshot_process"
NO_ANSWER = Snapshots(["The attached databases got no snapshot, since the process that takes them did not answer."])
_IDLE_SECONDS, _LONGEST_SECONDS = 240, 900
_WAY = DATABASES.encode().split(b"/")[1:]


class SnapshotJob(msgspec.Struct, frozen=True):
    branch: Branch
    server: Server


class SnapshotRequest(msgspec.Struct, frozen=True):
    environment: dict[str, str]
    remembered: dict[str, dict[str, str]]


class DatabaseSnapshots:
    def __init__(self, branch: Branch, server: Server, state: MountState, queries: BackgroundQueries) -> None:
        self._job, self._state, self._queries = SnapshotJob(branch, server), state, queries
        self._turn = trio.Lock()
        self._process: trio.Process | None = None
        self._used_at = 0.0
        self._remembered: dict[str, dict[str, str]] = {}
        """The URLs that callers had, for a savepoint that has no caller. They are only in memory."""

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    async def is_any_attached(self) -> bool:
        with trio.move_on_after(PATIENCE_SECONDS), contextlib.suppress(OSError):
            return await patiently(self._has_snapshot)
        return False

    async def take(self, environment: Mapping[str, str]) -> list[str]:
        """Returns the failures. The process makes an edit, so the caller must not hold the branch's turn."""
        if not await self.is_any_attached():
            return []
        with trio.move_on_after(PATIENCE_SECONDS):  # the process reads .env from the last commit
            await self._state.queue.drain()
        variables = {paths.storable(name): paths.storable(value) for name, value in environment.items()}
        async with self._turn:
            done = await self._ask(SnapshotRequest(variables, self._remembered))
        self._remembered |= done.settings
        for failure in done.failures:
            log.warning("%s", failure)
        return done.failures

    def _has_snapshot(self) -> bool:
        tree, directory = self._state.tree, ROOT
        for name in _WAY:
            if not (directory := tree.listing(directory).get(name, 0)):
                return False
        return any(SNAPSHOT.encode() in tree.listing(each) for each in list(tree.listing(directory).values()))

    async def _ask(self, request: SnapshotRequest) -> Snapshots:
        line = b""
        try:
            with trio.move_on_after(_LONGEST_SECONDS), contextlib.suppress(OSError, trio.BrokenResourceError):
                process = self._process if self._process and self._process.poll() is None else await self._start()
                assert process.stdin
                assert process.stdout
                await process.stdin.send_all(msgspec.json.encode(request) + b"\n")
                while not line.endswith(b"\n") and (piece := await process.stdout.receive_some()):
                    line += piece
        finally:
            self._used_at = trio.current_time()
            if self._process and not line.endswith(b"\n"):  # its answer would be taken for the next one
                self._process.kill()
                self._process = None
        return msgspec.json.decode(line, type=Snapshots) if line.endswith(b"\n") else NO_ANSWER

    async def _start(self) -> trio.Process:
        process = self._process = await trio.lowlevel.open_process(
            subprocesses.command(PROCESS),
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=subprocesses.environment(), cwd="/",
        )  # fmt: skip
        self._queries.start(lambda: self._end_when_idle(process))
        assert process.stdin
        await process.stdin.send_all(msgspec.json.encode(self._job) + b"\n")
        return process

    async def _end_when_idle(self, process: trio.Process) -> None:
        """The process also ends with the daemon, since its input then closes."""
        assert process.stdio
        while process is self._process and process.poll() is None:
            await trio.sleep(_IDLE_SECONDS / 4)
            if process is self._process and not self.is_busy and trio.current_time() > self._used_at + _IDLE_SECONDS:
                self._process = None
        await process.stdio.aclose()
        await process.wait()
