"""Builds the parts that handle steps, the policy and the quota, and answers the control requests for them."""

from collections.abc import Callable
from typing import assert_never
from uuid import UUID

import trio
from msgspec.structs import replace

from pgfs import processes
from pgfs.agents import launcher, sessions
from pgfs.agents.attribution import Attribution
from pgfs.agents.step_hosts import Call
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.registry import Record
from pgfs.daemon.server_access import Server
from pgfs.daemon.space.quota_meter import QuotaMeter
from pgfs.daemon.steps.admission import Admission, ProposedStep
from pgfs.daemon.steps.automatic_savepoints import AutomaticSavepoints
from pgfs.daemon.steps.database_snapshots import DatabaseSnapshots
from pgfs.daemon.steps.guard_service import GuardService
from pgfs.daemon.steps.hook_events import HookEvents
from pgfs.daemon.steps.read_recorder import ReadRecorder
from pgfs.daemon.steps.running_steps import RunningSteps
from pgfs.daemon.steps.step_recovery import RunningStep
from pgfs.errors import PgfsError
from pgfs.history.journal import steps
from pgfs.model.operations import Caller
from pgfs.policy.redaction import redact
from pgfs.vfs.state import MountState


class StepService:
    def __init__(
        self,
        record: Record,
        server: Server,
        state: MountState,
        attribution: Attribution,
        live: LiveBranch,
        queries: BackgroundQueries,
        last_purge: Callable[[], int],
    ) -> None:
        self._branch, self._state, self._attribution, self._queries = record.branch, state, attribution, queries
        snapshots = self._snapshots = DatabaseSnapshots(record.branch, server, state, queries)
        self._automatic = AutomaticSavepoints(live, state.queue, snapshots)
        self._guard_service = GuardService(record, state.guard, queries, self._automatic, live.rehearse_rollback)
        self._quota_meter = QuotaMeter(record.branch.workspace_id, state, queries)
        self.reads = ReadRecorder(record.branch, state, attribution, queries, last_purge)
        self.running = RunningSteps(record.branch, queries, attribution, state.queue, state.recovery, self.reads)
        self._admission = Admission(
            record.branch, record.identity, queries, self._guard_service, self._automatic, snapshots
        )
        self._hooks = HookEvents(
            record, queries, attribution, self._guard_service, self._admission, self.running, self._automatic, snapshots
        )

    async def load(self, member: UUID) -> None:
        """Call before the first request."""
        database, branch = self._queries.database, self._branch
        launcher.repair()
        await self._guard_service.load()
        await self._quota_meter.load()
        await self._queries.query(lambda: steps.abandon(database, branch, member, self.running.numbers()))
        await self.running.load()

    def start(self) -> None:
        for work in (self._automatic.run, self.running.await_deaths, self._guard_service.await_releases):
            self._queries.start(work)
        self._queries.start(self._quota_meter.watch)
        self._queries.start(self.reads.run)
        self._queries.start(lambda: self.reads.turn_off_when_idle(lambda: bool(self.running.numbers())))

    def reload_soon(self) -> None:
        """Loads a policy that was set on another machine."""
        self._queries.start(self._guard_service.load)

    def forget_prompts(self) -> None:
        """After a purge. A prompt may hold the purged secret, and the next step would put it into the journal again."""
        for host in self._attribution.hosts.values():
            for session in host.sessions.values():
                session.prompt = None
            self.running.saved.note_host(host)

    @property
    def tracks_steps(self) -> bool:
        return bool(self._attribution.hosts or self._attribution.runs)

    async def answer(self, request: protocol.StepRequest, client: Client) -> object:
        match request:
            case protocol.Hook():
                return await self._hooks.answer(request, client)
            case protocol.Identify():
                identity = await self._state.callers.inspect(request.pid or client.pid, client.uid, b"pgfs")
                return identity.caller_of_command(request.thread)
            case protocol.ListStrangers():
                writers = {handle.caller.pid for handle in self._state.handles.values() if handle.caller.pid}
                return self._attribution.strangers_to(client.pid, writers)
            case protocol.Begin():
                return await self._begin(request, client)
            case protocol.Adopt():
                if (running := self.running.numbered(request.step)) and (process := processes.find(request.pid)):
                    self.running.adopt(running, process.birth, replace(request.caller, step=request.step))
            case protocol.End():
                await self._end(request)
            case protocol.AddEffect():
                return await self.running.add_effect(
                    request.step, redact(request.description), request.inverse, request.directory
                )
            case protocol.Reload():
                await self._guard_service.load()
                await self._quota_meter.load()
            case protocol.HasAttached():
                return await self._snapshots.is_any_attached()
            case protocol.TakeSnapshots():
                return await self._snapshots.take(request.environment)
            case _:
                assert_never(request)
        return None

    async def _begin(self, request: protocol.Begin, client: Client) -> int | None:
        caller, lineage = request.caller, processes.lineage(client.pid)
        if not lineage:
            raise PgfsError("This process cannot be seen from the mount.", "run it where the mount was made")
        proposed = ProposedStep.of(request, client.request_size)
        admitted = await self._admission.admit(proposed, client, needs_journal=True)
        running = RunningStep(admitted, lineage[0].birth, request.directory)
        if request.in_process:
            environment = await trio.to_thread.run_sync(processes.environment, client.pid)
            running.host = self._attribution.host(lineage, sessions.named_actor(environment or {}))
            running.call = Call(
                admitted.step, caller.actor, processes.present(), parent=caller.step, thread=request.thread
            )
        self.running.begin(running)
        return admitted.step

    async def _end(self, request: protocol.End) -> None:
        if running := self.running.numbered(request.step):
            await self.running.end(running, request.status, request.exit_status, request.result, request.has_run)
        if request.ends_task and self._guard_service.policy.savepoints.after_task:
            why, caller = f"after step {request.step}", Caller(request.actor)
            await self._snapshots.take({})
            await self._queries.start_and_wait(lambda: self._automatic.take(why, "medium", caller))
