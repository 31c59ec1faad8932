"""Finds the programs that are in the way of a rollback or an edit, in all this machine's mounts, and stops them."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import trio
from msgspec.structs import replace

from pgfs import processes
from pgfs.daemon import mount_table
from pgfs.daemon.control import protocol, siblings
from pgfs.daemon.live import procfs
from pgfs.daemon.live.open_files import OpenFiles
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox.checkpoint_restore import CheckpointRestore
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.services.host_services import HostServices
from pgfs.errors import PgfsError
from pgfs.history import sandbox_layer
from pgfs.history.edits import affected_files, rollback
from pgfs.model import paths, previews
from pgfs.model.changes import Rollback
from pgfs.model.edits import Programs
from pgfs.model.operations import Caller
from pgfs.model.programs import OpenFile, Outcome, Program, mentioning, of_mount_points, refusal, written_on_exit
from pgfs.model.refs import spelled_as
from pgfs.model.versions import tip_of
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.vfs.state import MountState

T = TypeVar("T")

_GRACE_SECONDS, _KILL_SECONDS, _SIBLING_SECONDS = 5, 5, 10
_REASONS = ("database", "lock", "writing")


class _MustStop(Exception):
    """Aborts a rollback so that programs can be stopped, which cannot exit while the gate is closed.

    It is then tried again.
    """

    def __init__(self, programs: list[Program], services: set[str]) -> None:
        self.programs, self.services = programs, services


class ProgramGuard:
    def __init__(
        self,
        record: Record,
        state: MountState,
        files: OpenFiles,
        live: LiveBranch,
        sandbox: Sandbox,
        services: HostServices,
        checkpoints: CheckpointRestore,
        database: Database,
        has_company: Callable[[], bool],
    ) -> None:
        self._record, self._state, self._files, self._live = record, state, files, live
        self._services = services
        self._sandbox, self._checkpoints, self._database, self._has_company = (
            sandbox,
            checkpoints,
            database,
            has_company,
        )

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
        asked = protocol.ListUsers(request.affected, bool(request.displaced or self._sandbox.services))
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
                services = await self._services_between(tip_of(plan.old), tip_of(plan.new)) if may_stop else set()
                if services or any(program.outcome != "forced" for program in found):
                    raise _MustStop(found, services)
                forced.extend(found)

            report = await self._checkpoints.roll_back(order, lambda: self._live.roll_back(order, vet, owner))
            return replace(report, programs=forced) if forced else report

        async with self._services.changing():
            try:
                return await attempt(order, programs, True)
            except _MustStop as must:
                stopped, services = must.programs, must.services
            # Programs write as they exit, so the tree is no longer the one that was previewed.
            seen, running = previews.reviewed(order.expect), self._services.running
            data = [paths.spelled(path) for name in services & running.keys() for path in running[name].spec.data]
            expect = seen.waiving((*written_on_exit(stopped, await self.open_files()), *data)).expect if seen else None
            await self._services.stop(lambda spec: spec.name in services)
            async with self._stopped(stopped, []):
                with mentioning(stopped):
                    return replace(await attempt(replace(order, expect=expect), programs, False), programs=stopped)

    @contextlib.asynccontextmanager
    async def cleared(self, request: protocol.Borrow) -> AsyncIterator[list[str]]:
        """Stops the programs and the services that are in the way of an edit.

        Yields a list that afterwards names each service that did not restart.
        """
        problems: list[str] = []
        async with self._services.changing():
            services = self._services.overlapping([b""] if request.purges else request.changed)
            if request.source and self._services.running:
                await self._live.drain()
                services |= await self._services_between(self._state.queue.readable, request.source)
            await self._services.stop(lambda spec: spec.name in services)
            async with self._stopped(await self.find(request.clear) if request.clear else [], problems):
                yield problems

    async def _services_between(self, one: int, other: int) -> set[str]:
        """The running services whose data may differ between two versions."""
        differs = partial(sandbox_layer.may_differ, self._database, self._record.branch.workspace_id, one, other)
        return {
            name
            for name, service in list(self._services.running.items())
            for path in service.spec.data
            if await self._live.query(partial(differs, paths.as_text(path)))
        }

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
        caller, is_service = request.caller, bool(self._service_of(program))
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

    def _service_of(self, program: Program) -> int | None:
        """The tag of the service's job, if the program belongs to a service."""
        tag = processes.job_tag(program.pid) if program.pid and self._sandbox.instance else None
        return tag if any(job.tag == tag for job in self._sandbox.services.values()) else None

    @contextlib.asynccontextmanager
    async def _stopped(self, programs: list[Program], problems: list[str]) -> AsyncIterator[None]:
        pids = {program.pid for program in programs if program.pid and program.outcome == "stopped"}
        tags = {self._service_of(program) for program in programs if program.outcome == "restarted"}
        services = {step: job for step, job in self._sandbox.services.items() if job.tag in tags}
        if services:
            async with self._sandbox.taking_turn():
                members = await self._sandbox.instance.members() if self._sandbox.instance else []
                await _end(pids | {member.host_pid for member in members if member.tag in tags})
        elif pids:
            await _end(pids)
        try:
            yield
        finally:
            for step, job in services.items():
                async with self._sandbox.taking_turn():
                    try:
                        if self._sandbox.services.get(step) is job:
                            await self._sandbox.start_service(job.recipe)
                    except PgfsError as error:
                        problems.append(f"Service {step} did not start again. {error.cause}")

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


async def _end(pids: set[int]) -> None:
    """Sends SIGTERM first, so that each program can close its database, and SIGKILL after a grace period."""
    births = [process.birth for pid in pids if (process := processes.find(pid))]
    for numbers, seconds in (((signal.SIGTERM, signal.SIGCONT), _GRACE_SECONDS), ((signal.SIGKILL,), _KILL_SECONDS)):
        for ticks, pid in births:
            for number in numbers:
                procfs.send_signal(pid, ticks, number)
        with trio.move_on_after(seconds):
            while any(map(procfs.has_threads, births)):
                await trio.sleep(0.005)
            return
