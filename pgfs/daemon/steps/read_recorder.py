"""Stores the reads that the vfs has noted, and keeps it noting them only while some step has a process."""

import logging
from collections.abc import Callable

import trio

from pgfs import processes
from pgfs.agents.attribution import Attribution
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.errors import PgfsError
from pgfs.history.journal import reads
from pgfs.model.branches import Branch
from pgfs.processes import Birth
from pgfs.vfs.recovery_log import RecoveryTable
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

_STORING_SECONDS = 2
_RETRY_SECONDS = 0.1


class ReadRecorder:
    def __init__(
        self,
        branch: Branch,
        state: MountState,
        attribution: Attribution,
        queries: BackgroundQueries,
        last_purge: Callable[[], int],
    ) -> None:
        """`last_purge` gives the number of the latest purge that the mount has dropped its caches for."""
        self._branch, self._state, self._log = branch, state, state.reads
        self._attribution, self._queries, self._last_purge = attribution, queries, last_purge
        self._since: RecoveryTable[Birth] = state.recovery.table("reading since", Birth)
        """While reads are noted, one row: no step has a process that is older than this."""
        self._outsiders: set[Birth] = set()
        """The younger processes that belong to no step."""
        self._survivor: Birth | None = None
        self._begun = 0
        self._turned_on = trio.Event()
        self._storing = trio.Lock()
        if self._since:
            self.begin_step()

    def begin_step(self) -> None:
        self._begun += 1
        self._log.forget_readers()
        self._log.is_on = True
        self._turned_on.set()
        if not self._since:
            self._since.put(0, processes.present())

    async def run(self) -> None:
        """Stores reads in batches, as long as there may be any."""
        while True:
            if not self._log.pending:
                await self._turned_on.wait()
            with trio.move_on_after(_STORING_SECONDS):
                await self._log.has_batch.wait()
            await self.store()
            await trio.sleep(_RETRY_SECONDS)

    async def turn_off_when_idle(self, has_open_steps: Callable[[], bool]) -> None:
        """A step may leave a program running, such as a server. What that reads later is the step's too."""
        while True:
            await self._turned_on.wait()
            await trio.sleep(_STORING_SECONDS)
            if has_open_steps() or (self._survivor and processes.is_alive(self._survivor)):
                continue
            begun = self._begun
            self._survivor = await trio.to_thread.run_sync(self._find_survivor, self._since[0], abandon_on_cancel=True)
            if not self._survivor and begun == self._begun:
                self._log.turn_off()
                self._turned_on = trio.Event()
                self._since.remove(0)
                self._outsiders.clear()

    async def store(self) -> None:
        """Returns when the reads so far are stored, unless the mount has yet to learn of a purge."""
        async with self._storing:
            if not (batch := dict(self._log.pending)):
                return
            database, purge = self._queries.database, self._last_purge()
            found = [(step, path) for step, path, _ in batch.values()]
            try:
                # After history was lost, a step's number may be another step's.
                if not self._state.queue.is_halted and not await self._queries.until_answered(
                    lambda: reads.add(database, self._branch, purge, found)
                ):
                    return
            except PgfsError as error:
                log.warning("%d reads were not recorded: %s", len(batch), error.cause)
            self._log.remove(batch)
            self._state.recovery.save()

    async def store_briefly(self) -> None:
        """As store(), but during an outage it returns after a few seconds."""
        if self._log.pending:
            await self._queries.start_and_wait(self.store)

    def _find_survivor(self, since: Birth) -> Birth | None:
        """A living process of some step. Call in a thread."""
        living = [found for found in map(processes.find, processes.pids()) if found and not found.is_dead]
        self._outsiders &= {process.birth for process in living}
        for process in living:
            if process.birth > since and process.birth not in self._outsiders:
                identity = self._attribution.identify(process.pid, 0, processes.environment(process.pid) or {})
                if identity.lasting_step:
                    return process.birth
                self._outsiders.add(process.birth)
        return None
