"""Answers the control requests that only a writable mount serves."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Answer, Client
from pgfs.daemon.live.programs import ProgramGuard
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.sandbox.checkpoint_restore import CheckpointRestore
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.services.manager import Services
from pgfs.daemon.space.gc_schedule import GcSchedule
from pgfs.daemon.steps.step_service import StepService
from pgfs.errors import DamageError
from pgfs.history.edits import rollback
from pgfs.history.edits.rollback import summarised
from pgfs.model.changes import Rollback


class WritableRequests:
    def __init__(
        self,
        core: MountCore,
        live: LiveBranch,
        steps: StepService,
        sandbox: Sandbox,
        services: Services,
        checkpoints: CheckpointRestore,
        programs: ProgramGuard,
        purges: PurgeInvalidation,
        gc_schedule: GcSchedule,
        update_siblings: Callable[[], Awaitable[None]],
        answer_others: Answer,
    ) -> None:
        self._core, self._live, self._steps, self._services = core, live, steps, services
        self._sandbox, self._checkpoints, self._programs = sandbox, checkpoints, programs
        self._purges, self._gc_schedule = purges, gc_schedule
        self._update_siblings, self._answer_others = update_siblings, answer_others

    async def answer(self, request: protocol.Request, client: Client) -> object:
        match request:
            case protocol.Drain():
                await self._drain(request)
                return None
            case protocol.Borrow():
                return await self._lend(request, client)
            case protocol.Save(with_processes=True):
                return await self._checkpoints.save(request)
            case protocol.Save():
                return await self._live.savepoint(
                    request.name, request.message, request.caller, request.extras, request.expect
                )
            case protocol.RollBack():
                return await self._roll_back(request)
            case protocol.ListOpenFiles():
                return await self._programs.open_files(request.only_here)
            case protocol.ListUsers():
                return await self._programs.users(request.inodes, request.with_writers)
            case protocol.FindPrograms():
                return await self._programs.find(request)
            case protocol.Launch():
                return await self._sandbox.launch(request.recipe, client)
            case protocol.Attend():
                return await self._sandbox.attend_again(request.ticket, client)
            case protocol.LaunchService():
                return await self._services.launch(request.recipe)
            case protocol.FindServices():
                return await self._programs.find_services(request)
            case protocol.ListProcesses():
                return await self._services.processes()
            case protocol.StopProcesses():
                return await self._services.stop_for_good(request)
            case protocol.Resume():
                return await self._checkpoints.resume(request)
            case protocol.Reload():
                self._gc_schedule.reconsider()
        if isinstance(request, protocol.StepRequest):
            return await self._steps.answer(request, client)
        return await self._answer_others(request, client)

    async def _drain(self, request: protocol.Drain) -> None:
        # A command that sets a time limit only wants to read, and can do so even if a failover has lost history.
        excused = [DamageError] if request.seconds else []
        with trio.move_on_after(request.seconds or math.inf), contextlib.suppress(*excused):
            await self._live.drain(request.write_back)
            await self._steps.reads.store_briefly()

    async def _lend(self, request: protocol.Borrow, client: Client) -> protocol.Returned:
        queue = self._core.state.queue
        async with self._programs.cleared(request) as returned:
            before = queue.head
            purges = self._purges if request.purges else None
            returned.holders = await self._live.lend(client, self._core.background, purges)
            await self._checkpoints.follow_edit(before, queue.head, request.purges)
        await self._announce_change()
        return returned

    async def _roll_back(self, request: protocol.RollBack) -> Rollback:
        core = self._core
        order = rollback.RollbackRequest.under_policy(
            core.state.guard.policy, request.caller, request.ref, request.expect, self._steps.running.has_effects
        )
        report = await self._programs.roll_back(order, request.programs, core.background)
        summarise = partial(summarised, core.database, core.record.branch, report, core.state.loader.view)
        # Meanwhile the watchers' events are being raised.
        report = await rollback.add_summary(order, report, lambda: core.queries.query(summarise))
        await self._announce_change()
        return report

    async def _announce_change(self) -> None:
        """When the command returns, file watchers have their events and this machine's other mounts show the change."""
        await self._core.watchers.announced()
        await self._update_siblings()
