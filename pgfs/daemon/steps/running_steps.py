"""The steps that are under way in a mount, until they end or their process does."""

from datetime import UTC, datetime

import trio

from pgfs import processes
from pgfs.agents.attribution import Attribution
from pgfs.agents.step_hosts import Call, StepHost
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.steps.read_recorder import ReadRecorder
from pgfs.daemon.steps.step_recovery import RunningStep, SavedSteps
from pgfs.history.journal import effects, steps
from pgfs.model.branches import Branch
from pgfs.model.changes import Effect
from pgfs.model.clock import as_datetime
from pgfs.model.operations import Caller
from pgfs.processes import Birth
from pgfs.vfs.queue import Queue
from pgfs.vfs.recovery_log import RecoveryLog

_DEATH_CHECK_SECONDS = 1
_REMEMBERED = 1000


class RunningSteps:
    def __init__(
        self,
        branch: Branch,
        queries: BackgroundQueries,
        attribution: Attribution,
        queue: Queue,
        recovery: RecoveryLog,
        reads: ReadRecorder,
    ) -> None:
        self._branch, self._queries, self._database = branch, queries, queries.database
        self._attribution, self._queue, self._reads = attribution, queue, reads
        self.saved = SavedSteps(recovery, attribution)
        self._open, self._interrupted = self.saved.restore()
        """Interrupted steps are remembered, since a late event may still say how they ended."""
        self._begun = trio.Event()
        if self._open:
            self._begun.set()
            reads.begin_step()
        self.has_effects = False
        """Whether any step has an outside effect. If none has, a rollback skips the query for them."""

    async def load(self) -> None:
        self.has_effects = await self._queries.query(lambda: effects.exist(self._database, self._branch.workspace_id))

    def begin(self, running: RunningStep) -> None:
        if running.host and running.call:
            running.host.open(running.call)
        running.began_after = self._queue.head
        self._open.append(running)
        self._reads.begin_step()
        self._begun.set()
        self.saved.note(running, "open")

    def adopt(self, running: RunningStep, root: Birth, caller: Caller) -> None:
        running.root, self._attribution.runs[root] = root, caller
        self.saved.note(running, "open")

    def numbers(self) -> list[int]:
        return [running.admitted.step for running in self._open if running.admitted.step]

    def numbered(self, step: int) -> RunningStep | None:
        return next((running for running in self._open if running.admitted.step == step), None)

    def of_host(self, host: StepHost, interrupted_too: bool = False) -> list[tuple[RunningStep, Call]]:
        """Oldest first. With `interrupted_too`, the interrupted steps follow the open ones."""
        among = self._open + self._interrupted * interrupted_too
        return [(running, running.call) for running in among if running.host is host and running.call]

    async def end(
        self,
        running: RunningStep,
        status: str,
        exit_status: int | None = None,
        result: object = None,
        has_run: bool = True,
    ) -> None:
        is_first = running in self._open
        (self._open if is_first else self._interrupted).remove(running)
        if status == "interrupted":
            self._interrupted = [*self._interrupted[-_REMEMBERED:], running]
        if running.host and running.call:
            running.host.close(running.call)
        self._attribution.runs.pop(running.root or (0, 0), None)
        # A write that is dated after the step's end counts as late, so the end must not be earlier than its writes.
        at = max(datetime.now(UTC), as_datetime(self._queue.latest_time(running.began_after)))
        admitted = running.admitted
        if (step := admitted.step) is None:
            self.saved.note(running, "ended")
            return
        text = admitted.redacted(result)

        async def write() -> None:
            await self._queue.drain()  # so whoever sees that it has ended also sees its work
            if self._queue.is_halted:  # history was lost, so the number may be another step's by now
                self.saved.note(running, "ended")
                return
            await self._reads.store()
            await self._queries.until_answered(
                lambda: steps.finish(self._database, self._branch, step, status, exit_status, text, at)
            )
            # Until this is saved, a new daemon would take the step for open, and the client would repeat its End.
            self.saved.note(running, "interrupted" if running in self._interrupted else "ended")
            for description, inverse in admitted.effects(status, has_run and is_first):
                await self.add_effect(step, description, inverse, running.directory)

        await self._queries.start_and_wait(write)

    async def add_effect(self, step: int, description: str, inverse: str | None, directory: str) -> Effect:
        self.has_effects = True
        return await self._queries.query(
            lambda: effects.add(self._database, self._branch.workspace_id, step, description, inverse, directory),
            is_idempotent=False,
        )

    async def await_deaths(self) -> None:
        """Ends each open step as interrupted when its process dies."""
        while True:
            await self._begun.wait()
            await trio.sleep(_DEATH_CHECK_SECONDS)
            for running in list(self._open):
                if running in self._open and not processes.is_alive(running.owner):
                    await self.end(running, "interrupted")
            if not self._open:
                self._begun = trio.Event()
