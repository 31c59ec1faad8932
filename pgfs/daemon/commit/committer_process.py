"""The process that moves a mount's spool into the database, so that no request waits for that work.

It reads its settings from stdin, and then versions to commit up to, one on each line. A version after the word
`soon` may wait for a second. It reports its progress on stdout.

After the line `finish`, or when stdin ends, it commits the rest of the spool and gives up the lease. But if the daemon
has died and its holder lives, it commits only what was requested: the next daemon may withdraw the rest.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
import time
from pathlib import Path

import msgspec

from pgfs.daemon import logs
from pgfs.daemon.server_access import Server
from pgfs.errors import DamageError, NoRoomError, PgfsError
from pgfs.model.progress import Progress
from pgfs.store.log import leases, writers
from pgfs.store.log.batches import BatchWriter, StrandedError
from pgfs.store.log.spool_label import SpoolLabel
from pgfs.store.pg.database import Database

log = logging.getLogger("pgfs.committer")

FINISH, SOON = b"finish\n", b"soon "

_STATEMENT_SECONDS = 30
_FINAL_SECONDS = 5
_SOON_SECONDS = 1  # well before the lease of a frozen daemon can pass on
_LONGEST_PAUSE = 1
_DYING_SECONDS = 0.05  # a process closes its descriptors one by one


class CommitterSettings(msgspec.Struct, frozen=True):
    server: Server
    spool: bytes
    label: SpoolLabel


class CommitLoop:
    def __init__(self, settings: CommitterSettings) -> None:
        self._label = settings.label
        self._spool = Path(os.fsdecode(settings.spool))
        self._database = Database(settings.server.dsn(), _STATEMENT_SECONDS, size=1, plans_once=True)
        self._database.key = settings.server.key
        self._batches = BatchWriter(self._database, self._spool, settings.label)
        self._wanted = self._promised = 0
        self._daemon_is_gone = self._has_successor = False
        self._woken = asyncio.Event()
        self._renew_at = 0.0
        """When to renew the lease next. That matters once the daemon, which sends the heartbeats, is gone."""
        self._problem: str | None = None

    async def run(self, requests: asyncio.StreamReader) -> None:
        listening = asyncio.create_task(self._listen(requests))
        working = asyncio.create_task(self._work())
        await asyncio.wait([listening, working], return_when=asyncio.FIRST_COMPLETED)
        # Whatever cannot be committed now stays in the spool for the next mount.
        reached = None
        while not working.done() and reached != self._batches.committed:
            reached = self._batches.committed
            await asyncio.wait([working], timeout=_FINAL_SECONDS)
        if working.done():
            working.result()

    async def _listen(self, requests: asyncio.StreamReader) -> None:
        async for line in requests:
            if line == FINISH:
                break
            if not line.startswith(SOON):
                self._want(int(line))
                continue
            if not self._promised:
                asyncio.get_running_loop().call_later(_SOON_SECONDS, self._keep_promise)
            self._promised = int(line.removeprefix(SOON))
        else:
            await asyncio.sleep(_DYING_SECONDS)
            self._has_successor = writers.is_owned(self._spool)
        self._daemon_is_gone = True
        self._woken.set()

    def _want(self, version: int) -> None:
        self._wanted = max(self._wanted, version)
        self._woken.set()

    def _keep_promise(self) -> None:
        self._want(self._promised)
        self._promised = 0

    async def _work(self) -> None:
        pause = 0.02
        while True:
            try:
                if not await self._step():
                    return
                pause = 0.02
            except PgfsError as error:
                self._report(error)
                if self._daemon_is_gone and isinstance(error, StrandedError):
                    return
                self._renew_at = 0  # a batch that is found committed may not have reached the standby yet
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)

    async def _step(self) -> bool:
        """Returns False when all is done."""
        if not self._renew_at or (self._daemon_is_gone and time.monotonic() >= self._renew_at):
            await leases.renew(self._database, self._label.branch.workspace_id, self._label.writer)
            self._renew_at = time.monotonic() + leases.BEAT_SECONDS
            if self._batches.committed >= self._wanted:
                self._report(None)
        if self._has_successor:
            return self._batches.committed < self._wanted and await self._batches.commit_next(self._wanted)
        if self._daemon_is_gone:
            if not await self._batches.commit_next():
                self._batches.doubt()  # after a failover, the spool may have what the database has lost
                if await self._batches.commit_next():
                    return True
                workspace = self._label.branch.workspace_id
                await writers.retire(self._database, workspace, self._spool, self._batches.unread_bytes())
                await self._database.close()
                self._report(None)
                return False
        elif self._batches.committed < self._wanted:
            wanted = self._wanted
            if not await self._batches.commit_next(wanted) and self._batches.committed < wanted:
                raise DamageError(
                    f"The spool in {self._spool} is damaged.", "copy your latest changes out of the mount"
                )
            self._report(None)
        else:
            self._woken.clear()
            await self._woken.wait()
        return True

    def _report(self, error: PgfsError | None) -> None:
        problem = error.cause if error else None
        if problem != self._problem:
            log.warning("%s", problem or "The database is back.")
        self._problem = problem
        batches, hint = self._batches, error.hint if error else None
        progress = Progress(batches.committed, problem, isinstance(error, NoRoomError), batches.rescue_branch, hint)
        with contextlib.suppress(BrokenPipeError):
            os.write(1, msgspec.json.encode(progress) + b"\n")


async def _main() -> None:
    requests = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), sys.stdin)
    if line := await requests.readline():
        await CommitLoop(msgspec.json.decode(line, type=CommitterSettings)).run(requests)


if __name__ == "__main__":
    # A system shutdown signals every process, and this one must go on until the daemon's queue is committed.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logs.start()
    gc.freeze()
    gc.set_threshold(50_000)
    asyncio.run(_main())
