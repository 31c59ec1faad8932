"""A mount's services, in the sandbox or outside it: it lists them, and stops them while their data changes."""

import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from typing import NamedTuple

import trio

from pgfs import processes
from pgfs import sandbox as helpers
from pgfs.daemon.control import protocol
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.sandbox.jobs import Job
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.services import termination
from pgfs.daemon.services.host_services import HostService, HostServices
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.model import paths
from pgfs.model.programs import Program
from pgfs.model.sandboxes import Aftermath, CommandSpec, Process
from pgfs.model.services import ServiceSpec
from pgfs.processes import Birth

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10


class Service(NamedTuple):
    """A user's service, or a database's server."""

    runner: Job | HostService
    recipe: CommandSpec | None
    """None for a database's server, which the next connection starts again."""
    data: Sequence[bytes]

    @property
    def step(self) -> int | None:
        return self.recipe.caller.step if self.recipe else None

    @property
    def is_sandboxed(self) -> bool:
        return isinstance(self.runner, Job)


class Services:
    """Call stop(), kill() and start_again() only inside changing()."""

    def __init__(self, core: MountCore, sandbox: Sandbox) -> None:
        self._core, self._sandbox, self._turn = core, sandbox, trio.Lock()
        self.host = HostServices(core, sandbox.outputs)
        core.filesystem.before_swap = self._fence

    def all(self) -> list[Service]:
        """Includes the users' services that have ended."""
        outside = [each for each in self.host.known.values() if each.spec.recipe or each.spec.is_database]
        return [Service(job, job.recipe, job.recipe.data) for job in self._sandbox.services.values()] + [
            Service(each, each.spec.recipe, each.spec.data) for each in outside
        ]

    def running(self) -> list[Service]:
        return [each for each in self.all() if self._is_running(each)]

    def of_process(self, pid: int | None) -> Service | None:
        if not (pid and (known := self.all())):
            return None
        tag, births = processes.job_tag(pid), {each.birth for each in processes.lineage(pid)}
        for service in known:
            if service.runner.tag == tag if isinstance(service.runner, Job) else service.runner.birth in births:
                return service
        return None

    def overlapping(self, changed: Iterable[bytes]) -> list[Service]:
        """The running services whose data lies above or below one of the paths."""
        tops = set(changed)
        return [
            service
            for service in self.all()
            if any(
                paths.is_within(data, tops) or any(paths.is_within(t, {data}) for t in tops) for data in service.data
            )
            and self._is_running(service)
        ]

    def as_program(self, service: Service) -> Program:
        pid = next((pid for _, pid in self._members(service)), None)
        command = " ".join(map(paths.as_text, service.recipe.command)) if service.recipe else "postgres"
        path = paths.spelled(service.data[0] if service.data else b"")
        return Program(pid, None, paths.storable(command), path, "service" if service.recipe else "server", "restarted")

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Nothing else starts or stops a service during the block."""
        async with self._turn:
            yield

    async def start_server(self, spec: ServiceSpec) -> Birth:
        async with self._turn:
            return (await self.host.start(spec)).birth

    async def launch(self, recipe: CommandSpec) -> Process:
        async with self._turn:
            for other in (each for each in self.running() if each.recipe):
                if shared := set(recipe.data) & set(other.data):
                    raise PgfsError(
                        f"Service {other.step} keeps its data in {paths.spelled(min(shared))[1:] or '.'} already.",
                        f"pgfs stop --service {other.step}",
                    )
            try:
                return await self._start(recipe)
            except PgfsError:
                self.host.forget(ServiceSpec.of(recipe).name)
                raise

    async def stop(self, chosen: Sequence[Service]) -> None:
        """Asks each to end, and kills it after a grace period."""
        awaited = []
        for service in chosen:
            members, runner = self._members(service), service.runner
            # PostgreSQL stops its own workers, in the right order.
            asked = members if service.recipe else members[:1]
            termination.ask(asked, signal.SIGTERM if isinstance(runner, Job) else runner.spec.stop_signal)
            awaited += members if isinstance(runner, Job) else [runner.birth]
        if chosen:
            await termination.ended(awaited, _GRACE_SECONDS)
            await self.kill(chosen)

    async def kill(self, chosen: Sequence[Service]) -> None:
        supervisors = [each.runner.birth for each in chosen if isinstance(each.runner, HostService)]
        await termination.ended([birth for each in chosen for birth in self._kill(each)] + supervisors)

    async def start_again(self, chosen: Sequence[Service], result: Aftermath) -> None:
        """Leaves out those that run, or that a user has stopped for good."""
        steps = {each.step for each in chosen}
        for service in self.all():
            if service.recipe and service.step in steps and not self._is_running(service):
                try:
                    result.restarted.append(await self._start(service.recipe))
                except PgfsError as error:
                    result.problems.append(f"Service {service.step} did not start again. {error.cause}")

    async def processes(self) -> list[Process]:
        """The sandbox's, and then those outside it."""
        found = await self._sandbox.processes()
        for service in list(self.host.known.values()):
            found += await self.host.describe(service)
        return found

    async def stop_for_good(self, request: protocol.StopProcesses) -> list[Process]:
        async with self._turn:
            chosen = self._chosen(request, await self.processes())
            steps = {process.service for process in chosen if process.service}
            named = [self.of_process(process.host_pid) for process in chosen if not process.sandboxed]
            outside = [each for each in self.all() if not each.is_sandboxed and (each in named or each.step in steps)]
            inside = [each for each in self.all() if each.data and each.step in steps and each not in outside]
            await self.stop(outside + inside)
            for runner in (each.runner for each in outside if isinstance(each.runner, HostService)):
                self.host.forget(runner.spec.name)
            ended = [p for p in chosen if not p.sandboxed or (p.pid and p.service in {each.step for each in inside})]
            killed = await self._sandbox.stop([process for process in chosen if process.sandboxed])
            return killed + [process for process in ended if process not in killed]

    async def close(self) -> None:
        """Kills all that is left outside the sandbox."""
        left = list(self.host.known.values())
        for service in left:
            self.host.kill(service)
            self.host.forget(service.spec.name)
        await termination.ended([service.birth for service in left])

    def _chosen(self, request: protocol.StopProcesses, known: list[Process]) -> list[Process]:
        wanted = [("process", pid, [p for p in known if p.pid == pid]) for pid in request.pids]
        for _, pid, _ in (each for each in wanted if len(each[2]) > 1):
            raise UsageError(f"Pid {pid} exists both inside and outside the sandbox.", "pgfs stop --service N")
        wanted += [("service", step, [p for p in known if p.service == step]) for step in request.services]
        for noun, number, _ in (each for each in wanted if not each[2]):
            raise PgfsError(f"{self._core.record.branch} has no {noun} {number}.", "pgfs ps")
        chosen = known if request.everything else [process for _, _, found in wanted for process in found]
        if not self._core.state.guard.policy.allows(request.caller, "take-back-others"):
            for other in (p for p in chosen if p.actor != request.caller.actor and not p.is_server):
                raise RefusedError(f"{request.caller.actor} may not stop what {other.actor} started.", "ask a person")
        return chosen

    async def _start(self, recipe: CommandSpec) -> Process:
        spec = ServiceSpec.of(recipe)
        if recipe.data:
            command = [
                *helpers.command("data_directories"),
                str(self._core.record.path),
                *map(os.fsdecode, recipe.data),
            ]
            own = {name: value for name, value in spec.environment.items() if name.startswith("PGFS_")}
            made = await trio.run_process(command, capture_stderr=True, check=False, cwd="/", env=own)
            if made.returncode:
                raise PgfsError(f"Cannot keep data in {paths.as_text(made.stderr).strip()}.", "name a real directory")
        if not recipe.is_sandboxed:
            return (await self.host.describe(await self.host.start(spec)))[0]
        async with self._sandbox.taking_turn():
            return await self._sandbox.start_service(recipe)

    def _is_running(self, service: Service) -> bool:
        return bool(self._members(service)) if isinstance(service.runner, Job) else service.runner.is_running

    def _members(self, service: Service) -> list[Birth]:
        """Oldest first."""
        if isinstance(runner := service.runner, HostService):
            return processes.descendants(runner.birth)
        return self._sandbox.instance.births_of(runner) if self._sandbox.instance else []

    def _kill(self, service: Service) -> list[Birth]:
        if isinstance(service.runner, HostService):
            return self.host.kill(service.runner)
        termination.ask(members := self._members(service), signal.SIGKILL)
        return members

    def _fence(self, changed: Collection[int], is_rollback: bool) -> None:
        """Kills each service whose data is swapped under it, as by another mount's rollback.

        Its requests that wait for the lease were meant for the old tree, so they must fail.
        """
        state = self._core.state
        if not (guarded := [each for each in self.all() if each.data and self._is_running(each)]):
            return
        places = {path for path in map(state.known.known_path, changed) if path is not None}
        hit = [each for each in guarded if any(paths.is_within(path, each.data) for path in places)]
        if not (killed := [birth for service in hit for birth in self._kill(service)]):
            return
        log.warning("killed the services of %s, whose data has changed", [paths.spelled(each.data[0]) for each in hit])
        state.fenced.update(pids := {pid for _, pid in killed})
        for handle in state.handles.values():
            if handle.can_write and handle.caller.pid in pids:
                handle.is_cut_off = True
                state.handles.touch(handle.number)
        self._core.background.start_soon(self._lift_fence, hit, killed, is_rollback)

    async def _lift_fence(self, hit: list[Service], killed: list[Birth], is_rollback: bool) -> None:
        """Only a rollback starts them again. Two mounts would otherwise restart each other's services for ever."""
        await termination.ended(killed, float("inf"))
        self._core.state.fenced.difference_update(pid for _, pid in killed)
        if is_rollback:
            await self._core.invalidation.told()
            async with self._turn:
                await self.kill([each for each in self.all() if each in hit])
                await self.start_again(hit, result := Aftermath())
                for problem in result.problems:
                    log.warning("%s", problem)
