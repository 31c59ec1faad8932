"""Finds the programs that are in the way of a rollback or an edit, in all this machine's mounts, and stops them."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import trio
from msgspec.structs import replace

from pgfs import processes
from pgfs.daemon import mount_table
from pgfs.daemon.control import protocol, siblings
from pgfs.daemon.live.open_files import OpenFiles
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox.checkpoint_restore import CheckpointRestore
from pgfs.daemon.services import termination
from pgfs.daemon.services.manager import Service, Services
from pgfs.history import sandbox_layer
from pgfs.history.edits import affected_files, rollback
from pgfs.model import paths, previews
from pgfs.model.changes import Rollback
from pgfs.model.edits import Programs
from pgfs.model.operations import Caller
from pgfs.model.programs import OpenFile, Outcome, Program, mentioning, of_mount_points, refusal, written_on_exit
from pgfs.model.refs import spelled_as
from pgfs.model.sandboxes import Aftermath
from pgfs.model.versions import tip_of
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.vfs.state import MountState

T = TypeVar("T")

_SIBLING_SECONDS = 10
_REASONS = ("database", "lock", "writing")


class _MustStop(Exception):
    """Aborts a rollback so that programs can be stopped, which cannot exit while the gate is closed.

    It is then tried again.
    """

    def __init__(self, programs: list[Program], services: list[Service]) -> None:
        self.programs, self.services = programs, services


class ProgramGuard:
    def __init__(
        self,
        record: Record,
        state: MountState,
        files: OpenFiles,
        live: LiveBranch,
        services: Services,
        checkpoints: CheckpointRestore,
        database: Database,
        has_company: Callable[[], bool],
    ) -> None:
        self._record, self._state, self._files, self._live = record, state, files, live
        self._services, self._checkpoints = services, checkpoints
        self._database, self._has_company = database, has_company

    async def open_files(self, only_here: bool = False) -> list[OpenFile]:
        own = await self._live.bounded(self._files.listing)
        others = [] if only_here else await self._ask_siblings(protocol.ListOpenFiles(only_here=True), list[OpenFile])
        return own + [replace(file, is_here=False) for file in others]

    async def users(self, inodes: list[int], with_writers: bool) -> list[tuple[int, Program]]:
        return await self._live.bounded(lambda: self._files.users(inodes, with_writers))

    async def find(self, request: protocol.FindPrograms) -> list[Program]:
        """One entry for each program, with what the request would do about it."""
        if not request.affected:
            return []
        has_services = any(service.recipe for service in self._services.all())
        asked = protocol.ListUsers(request.affected, bool(request.displaced) or has_services)
        found = await self.users(asked.inodes, asked.with_writers)
        found += await self._ask_siblings(asked, list[tuple[int, Program]])
        doomed = set[int]()
        if found and request.rollback_to:
            order = rollback.RollbackRequest.under_policy(
                self._state.guard.policy, request.caller, request.rollback_to[0]
            )
            doomed = await self._checkpoints.would_stop(order, *request.rollback_to)
        chosen: dict[int | None, Program] = {}
        for inode, program in sorted(found, key=lambda each: (_REASONS.index(each[1].reason), each[1].path)):
            if program.pid not in chosen and program.pid not in doomed:
                outcome = await self._outcome(program, request)
                if program.reason != "writing" or inode in request.displaced or outcome == "restarted":
                    chosen[program.pid] = replace(program, outcome=outcome)
        return sorted(chosen.values(), key=lambda program: program.pid or 0)

    async def find_services(self, request: protocol.FindServices) -> list[Program]:
        between = await self._services_between(request.before, request.target)
        restarted = self._restarted_by(request.caller)
        return [self._services.as_program(each) for each in self._services.all() if each in between + restarted]

    async def roll_back(self, order: rollback.RollbackRequest, programs: Programs, owner: trio.Nursery) -> Rollback:
        async def attempt(order: rollback.RollbackRequest, programs: Programs, may_stop: bool) -> Rollback:
            forced: list[Program] = []

            async def vet(plan: rollback.RollbackPlan) -> None:
                found = await self._in_the_way_of(plan, order, programs)
                if not may_stop:  # programs were stopped once already, so these have been started again
                    found = [replace(each, outcome="blocks") for each in found]
                found += await self._mounts_in_the_way_of(plan, programs)
                if error := refusal("rollback", found, programs != "refuse"):
                    raise error
                services = await self._services_between(tip_of(plan.old), tip_of(plan.new)) if may_stop else []
                # The sandbox is frozen, so its services without data can just be killed after the swap.
                services += [
                    each
                    for each in (self._services.running() if may_stop else ())
                    if each in restarted and each not in services and (each.data or not each.is_sandboxed)
                ]
                if services or any(program.outcome != "forced" for program in found):
                    raise _MustStop(found, services)
                forced.extend(found)

            report = await self._checkpoints.roll_back(order, lambda: self._live.roll_back(order, vet, owner))
            # If the tree was there already, a service may still have later changes in its memory.
            await self._services.kill([each for each in restarted if not each.is_sandboxed])
            return replace(report, programs=forced) if forced else report

        async with self._services.changing():
            restarted, result = self._restarted_by(order.caller), Aftermath()
            try:
                report = await attempt(order, programs, True)
            except _MustStop as must:
                ending = must.programs + list(map(self._services.as_program, must.services))
                # Programs write as they exit, so the tree is no longer the one that was previewed.
                seen = previews.reviewed(order.expect)
                expect = seen.waiving(written_on_exit(ending, await self.open_files())).expect if seen else None
                async with self._stopped(must.programs, must.services, result) as starting:
                    with mentioning(must.programs):
                        report = await attempt(replace(order, expect=expect), programs, False)
                    starting += restarted
                report = replace(report, programs=[program for program in ending if program.reason != "service"])
            else:
                await self._services.start_again(restarted, result)
        if result == Aftermath():
            return report
        earlier = report.processes or Aftermath()
        both = replace(earlier, restarted=result.restarted, problems=earlier.problems + result.problems)
        return replace(report, processes=both)

    @contextlib.asynccontextmanager
    async def cleared(self, request: protocol.Borrow) -> AsyncIterator[protocol.Returned]:
        """Stops the programs and the services that are in the way of an edit. Afterwards the report names them."""
        result = Aftermath()
        async with self._services.changing():
            services = self._services.overlapping([b""] if request.purges else request.changed)
            if request.source and any(service.data for service in self._services.all()):
                await self._live.drain()
                between = await self._services_between(self._state.queue.readable, request.source)
                services += [service for service in between if service not in services]
            found = await self.find(request.clear) if request.clear else []
            named = [self._services.of_process(program.pid) for program in found]
            report = [self._services.as_program(service) for service in services if service not in named]
            async with self._stopped(found, services, result):
                yield protocol.Returned([], result.problems, report)

    def _restarted_by(self, caller: Caller) -> list[Service]:
        """The services that any rollback restarts: all that the caller may stop, but not one that it is part of."""
        own, may_stop_others = self._services.of_process(caller.pid), self._may_stop_others(caller)
        return [
            each
            for each in self._services.all()
            if each.recipe and each != own and (may_stop_others or each.recipe.caller.actor == caller.actor)
        ]

    async def _services_between(self, one: int, other: int) -> list[Service]:
        """The running services whose data may differ between two versions."""
        differs = partial(sandbox_layer.may_differ, self._database, self._record.branch.workspace_id, one, other)
        return [
            service
            for service in self._services.running()
            if any([not path or await self._live.query(partial(differs, paths.as_text(path))) for path in service.data])
        ]

    async def _in_the_way_of(
        self, plan: rollback.RollbackPlan, order: rollback.RollbackRequest, programs: Programs
    ) -> list[Program]:
        if not (files := await self.open_files()):
            return []
        where = self._database, self._record.branch.workspace_id, plan.old, plan.new
        affected = await self._live.query(lambda: affected_files.affected_by_return(*where, files))
        target = spelled_as(order.ref, plan.ref), tip_of(plan.new)
        return await self.find(protocol.FindPrograms(list(affected), [], order.caller, programs, target))

    async def _mounts_in_the_way_of(self, plan: rollback.RollbackPlan, programs: Programs) -> list[Program]:
        if not (places := mount_table.inside(self._record.path)):
            return []
        trees = Trees(self._database, self._record.branch.workspace_id)
        replaced = await self._live.query(lambda: affected_files.replaced_between(trees, plan.old, plan.new, places))
        return of_mount_points(replaced, programs == "force")

    async def _outcome(self, program: Program, request: protocol.FindPrograms) -> Outcome:
        caller, is_service = request.caller, bool(self._user_service_of(program))
        if request.programs == "refuse" and not is_service:
            return "blocks"
        if not self._may_stop_others(caller) and await self._actor_of(program) != caller.actor:
            return "blocks"
        is_asker = program.pid in {each.pid for each in processes.lineage(caller.pid or 0)}
        may_stop = not is_asker and _may_signal(program.pid)
        if is_service and may_stop:
            return "restarted"
        if request.programs == "force":
            return "forced"
        return "stopped" if may_stop and request.programs == "stop" else "blocks"

    def _may_stop_others(self, caller: Caller) -> bool:
        return self._state.guard.policy.allows(caller, "take-back-others")

    async def _actor_of(self, program: Program) -> str | None:
        with contextlib.suppress(OSError):
            if program.pid:
                uid = os.stat(f"/proc/{program.pid}").st_uid
                return (await self._state.callers.inspect(program.pid, uid, b"")).caller.actor
        return None

    def _user_service_of(self, program: Program) -> Service | None:
        service = self._services.of_process(program.pid)
        return service if service and service.recipe else None

    @contextlib.asynccontextmanager
    async def _stopped(
        self, programs: list[Program], services: list[Service], result: Aftermath
    ) -> AsyncIterator[list[Service]]:
        """Yields the services that it starts again afterwards. It notes in `result` how that went."""
        found = (self._user_service_of(program) for program in programs if program.outcome == "restarted")
        wanted = [*services, *found]
        services = [each for each in self._services.all() if each in wanted]
        pids = {program.pid for program in programs if program.pid and program.outcome == "stopped"}
        await termination.end(list(filter(None, map(processes.birth_of, pids))))
        await self._services.stop(services)
        try:
            yield services
        finally:
            await self._services.start_again(services, result)

    async def _ask_siblings(self, request: protocol.Request, answer: type[list[T]]) -> list[T]:
        def ask() -> list[T]:
            return siblings.gather(self._record.branch, self._record.key, request, answer, _SIBLING_SECONDS)

        return await trio.to_thread.run_sync(ask, abandon_on_cancel=True) if self._has_company() else []


def _may_signal(pid: int | None) -> bool:
    with contextlib.suppress(OSError):
        if pid:
            os.kill(pid, 0)
            return True
    return False
