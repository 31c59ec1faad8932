"""Runs gc when it is due. It runs in a process of its own, so that it takes neither time nor memory from the daemon."""

import logging
import math

import msgspec
import trio

from pgfs.daemon import subprocesses
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.server_access import Server
from pgfs.errors import PgfsError, RefusedError
from pgfs.model.branches import Branch
from pgfs.upkeep import retention
from pgfs.upkeep.gc import ages

log = logging.getLogger(__name__)

_SETTLING_SECONDS = 60
_LONGEST_SLEEP = 3600  # another machine may change the schedule, and a laptop's clock stops while it sleeps


class GcJob(msgspec.Struct, frozen=True):
    branch: Branch
    server: Server


class GcSchedule:
    def __init__(self, branch: Branch, server: Server, queries: BackgroundQueries) -> None:
        self._job, self._queries = GcJob(branch, server), queries
        self._sleep = trio.CancelScope()

    def reconsider(self) -> None:
        """Reads the schedule again now."""
        self._sleep.cancel()

    async def run(self) -> None:
        mounted, was_refused = trio.current_time(), False
        while True:
            self._sleep = trio.CancelScope()
            try:
                pause = await self._run_if_due(trio.current_time() - mounted)
            except RefusedError:
                if not was_refused:
                    log.info("gc is left to an admin, since this token may not run it")
                pause, was_refused = math.inf, True  # a wrong clock can make a token look expired
            except PgfsError as error:
                log.warning("gc did not start: %s", error.cause)
                pause = _SETTLING_SECONDS
            with self._sleep:
                await trio.sleep(min(pause, _LONGEST_SLEEP))

    async def _run_if_due(self, mounted_for: float) -> float:
        """Returns how long to sleep."""
        database, workspace = self._queries.database, self._job.branch.workspace_id
        await self._queries.query(lambda: ages.note_time(database, workspace))
        every, age = await self._queries.query(lambda: retention.schedule(database, workspace))
        if (pause := max(every - age, min(every, _SETTLING_SECONDS) - mounted_for) if every else math.inf) > 0:
            return pause
        if await self._queries.query(lambda: retention.claim_run(database, workspace, every)):
            command, job = subprocesses.command("pgfs.jobs.gc_process"), msgspec.json.encode(self._job)
            try:
                await trio.run_process(command, stdin=job, env=subprocesses.environment(), check=False)
            except OSError as error:
                log.warning("gc did not start: %s", error.strerror)
        return every
