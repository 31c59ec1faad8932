"""Opens a mount's sandbox when a command needs it, closes it after its last process, and keeps its services."""

import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Container

import trio
from msgspec.structs import replace

from pgfs import config, processes
from pgfs.agents import sessions
from pgfs.agents.attribution import Attribution
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import INNER_SOCKET, Client, ControlSocket
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox import mount_plan
from pgfs.daemon.sandbox.command_relay import relay
from pgfs.daemon.sandbox.credentials import HiddenPaths
from pgfs.daemon.sandbox.instance import SandboxInstance
from pgfs.daemon.sandbox.jobs import Job, OutputCopier
from pgfs.daemon.sandbox.keeper_client import TETHER, KeeperClient
from pgfs.daemon.sandbox.saved_state import SavedInstance, SavedJob, SavedSandbox
from pgfs.daemon.server_access import Server
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import PgfsError, RefusedError
from pgfs.model import credentials, paths
from pgfs.model.sandboxes import INSIDE, CommandSpec, Confinement, Process
from pgfs.vfs.recovery_log import RecoveryTable
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

_CLIENT_CHECK_SECONDS = 0.1


class Sandbox:
    """Outlives each of its instances. Whatever starts, stops or freezes processes does so inside taking_turn()."""

    def __init__(
        self,
        record: Record,
        server: Server,
        holder: HolderClient,
        state: MountState,
        attribution: Attribution,
        nursery: trio.Nursery,
        answer_hook: Callable[[protocol.Hook, Client], Awaitable[object]],
        waiting: Container[int],
    ) -> None:
        """`answer_hook` is for the events of agents that run inside. `waiting` has the pids that wait on .pgfs."""
        self._record, self._server, self._attribution = record, server, attribution
        self._holder, self._state, self._nursery, self._answer_hook = holder, state, nursery, answer_hook
        self._turn, self._waiting = trio.Lock(), waiting
        self._control: ControlSocket | None = None
        self._spare: KeeperClient | None = None
        self._allowed: tuple[str, ...] = ()
        self._hidden_paths = HiddenPaths(set(), {})
        self.instance: SandboxInstance | None = None
        self.services: dict[int | None, Job] = {}
        """The latest job of each service, by its step."""
        self._attended: dict[int, Job] = {}
        """The jobs whose clients still wait for the return code, by the ticket that each client was given."""
        self.outputs = OutputCopier(holder, record.directory / "output", nursery)
        self._saved: RecoveryTable[SavedSandbox] = state.recovery.table("sandbox", SavedSandbox)
        if saved := self._saved.get(0):
            self._restore(saved)

    def start(self) -> None:
        self.outputs.resume()
        if INNER_SOCKET in self._holder.inherited:
            self._listen_inside()
        if not self.instance:
            self._holder.drop(TETHER)
        if self._saved:
            self._nursery.start_soon(self._take_over)
        for ticket, job in self._attended.items():
            self._nursery.start_soon(self._end_with_client, ticket, job)

    @contextlib.asynccontextmanager
    async def taking_turn(self) -> AsyncIterator[None]:
        """Holds the sandbox's lock. Afterwards it closes the instance if no process is left in it."""
        async with self._turn:
            try:
                yield
            finally:
                if self.instance and await self.instance.is_empty():
                    await self.close_instance()
                for job in self.instance.jobs.values() if self.instance else ():
                    job.is_starting = False
                self._save()

    async def open_for(self, recipe: CommandSpec) -> SandboxInstance:
        """The running instance, or a new one, set up for this command. Call inside taking_turn()."""
        hidden_paths = await trio.to_thread.run_sync(mount_plan.hidden_paths, recipe)
        if self.instance and not self.instance.keeper.is_open:
            await self.close_instance()
        if self.instance and (difference := await trio.to_thread.run_sync(self._difference, recipe, hidden_paths)):
            if not await self.instance.is_empty():
                raise RefusedError(
                    f"This branch's sandbox is running, and {difference}.",
                    "its runs share their files: end it with pgfs stop --all, or use a fork with --branch",
                )
            await self.close_instance()
        if not self.instance:
            record, self._allowed, self._hidden_paths = self._record, recipe.credentials, hidden_paths
            planned = await trio.to_thread.run_sync(mount_plan.plan, record, self._server, recipe, hidden_paths)
            mount_plan.prepare_inner_home(record, self._state.guard.policy.fail_closed)
            if not self._control:
                self._listen_inside()
            self.instance = self._new_instance(await self._take_keeper())
            await self.instance.open(planned)
        await self.instance.show(recipe.places)
        return self.instance

    def _difference(self, recipe: CommandSpec, hidden_paths: HiddenPaths) -> str | None:
        """How the credentials that the running instance shows differ from those that this command is to see."""
        if recipe.credentials != self._allowed:
            return f"was started with {' '.join(f'--credentials {n}' for n in self._allowed) or 'no --credentials'}"
        path = self._hidden_paths.leaves_open(hidden_paths)
        return path and f"does not hide {paths.from_disk(path)}"

    async def close_instance(self) -> None:
        if instance := self.instance:
            await instance.close()
            self.instance = None
            self._save()

    async def launch(self, recipe: CommandSpec, client: Client) -> int:
        given = await client.descriptors()
        streams, masters = given[:3], given[3:]
        try:
            try:
                async with self._turn:
                    instance = await self.open_for(recipe)
                    await instance.forget_ended_jobs()
                    job = await instance.new_job(self._adapted(recipe))
                    job.client = processes.birth_of(client.pid)
                    await instance.start(job, streams)
                    self._attended[ticket := int.from_bytes(os.urandom(7))] = job
                    self._save()
            except PgfsError:
                self._on_empty()
                raise
            finally:
                for descriptor in streams:
                    os.close(descriptor)
            return await self._attend(ticket, client, masters)
        finally:
            for descriptor in masters:
                os.close(descriptor)

    async def attend_again(self, ticket: int, client: Client) -> int:
        given = await client.descriptors()
        masters = given[3:]
        try:
            if ticket not in self._attended:
                raise PgfsError("The sandbox no longer knows that command.", "pgfs ps")
            return await self._attend(ticket, client, masters)
        finally:
            for descriptor in (*given[:3], *masters):
                os.close(descriptor)

    async def _attend(self, ticket: int, client: Client, masters: list[int]) -> int:
        """Passes the client's signals to the command until it ends, and sends its return code."""
        job = self._attended[ticket]
        try:
            await client.send(protocol.encode_result(ticket))
            await _pass_on_signals(job, client)
            async with self.taking_turn():  # closes the instance now, if that was its last process
                pass
            await client.send(protocol.encode_result(job.returncode))
        finally:
            self._attended.pop(ticket, None)
            self._save()
        if masters:  # keep reading its terminal, or a process that it left running would fail at its next write
            await client.more()
            if self.instance:
                self.instance.log_from(job, masters.pop())
        return job.returncode

    async def start_service(self, recipe: CommandSpec) -> Process:
        """Call inside taking_turn()."""
        instance = await self.open_for(recipe)
        job = await instance.new_job(self._adapted(recipe))
        (output, writing), null = os.pipe(), os.open(os.devnull, os.O_RDONLY)
        instance.log_from(job, output)
        try:
            member = await instance.start(job, [null, writing, writing])
        finally:
            os.close(null)
            os.close(writing)
        self.services[recipe.caller.step] = job
        self._save()
        return await trio.to_thread.run_sync(job.describe, member)

    async def processes(self) -> list[Process]:
        """Oldest first, and then the services that have ended."""
        found = (
            await self.instance.describe(sorted(await self.instance.members(), key=lambda m: m.ticks))
            if self.instance
            else []
        )
        running = {process.service for process in found}
        return found + [job.describe(None) for step, job in self.services.items() if step not in running]

    async def stop(self, chosen: list[Process]) -> list[Process]:
        """Stops processes with their descendants. A service that is stopped this way does not start again."""
        async with self.taking_turn():
            for process in chosen:
                self.services.pop(process.service, None)
            if not (instance := self.instance):
                return chosen
            async with instance.frozen():
                doomed = {process.host_pid for process in chosen}
                for member in (found := await instance.members()):
                    doomed.update([member.host_pid] * (member.parent in doomed))
                stopped = await instance.describe(found := [member for member in found if member.host_pid in doomed])
                await instance.kill(found)
            return stopped + [process for process in chosen if process.pid is None]

    def _listen_inside(self) -> None:
        directory = mount_plan.socket_directory(self._record, mount_plan.inside_directory(self._record))
        self._control = ControlSocket(self._record, self._holder, directory)
        self._nursery.start_soon(self._control.serve, self._answer_inside)

    async def _answer_inside(self, request: protocol.Request, client: Client) -> object:
        """A sandboxed process may only report an agent's event, or have a pgfs command run for it."""
        if isinstance(request, protocol.Hook):
            return await self._answer_hook(request, client)
        instance, identity = self.instance, await self._state.callers.inspect(client.pid, client.uid, b"pgfs")
        caller = identity.caller_of_command(client.pid)
        if not (
            isinstance(request, protocol.Relay)
            and instance
            and processes.job_tag(client.pid) in instance.jobs
            and caller.is_agent
        ):
            raise RefusedError("A sandbox may not ask for that.", "run the command outside it")
        return await relay(request, client, Confinement(self._record.key, instance.places, request.directory, caller))

    def _new_instance(self, keeper: KeeperClient) -> SandboxInstance:
        return SandboxInstance(keeper, self._attribution, self.outputs, self._nursery, self._save, self._waiting)

    def _save(self) -> None:
        instance = self.instance if self.instance and self.instance.keeper.pid else None
        jobs = list(
            dict.fromkeys(
                [*(instance.jobs.values() if instance else ()), *self.services.values(), *self._attended.values()]
            )
        )
        if not (instance or jobs or self._saved):
            return
        saved = SavedSandbox(
            list(map(SavedJob.of, jobs)), None, list(map(jobs.index, self.services.values())),
            {ticket: jobs.index(job) for ticket, job in self._attended.items()},
        )  # fmt: skip
        if instance:
            former, own = list(map(os.fsencode, instance.former)), list(map(jobs.index, instance.jobs.values()))
            hidden = set(map(os.fsencode, self._hidden_paths.hidden))
            saved.box = SavedInstance(
                instance.keeper.birth, list(instance.places), former, instance.is_frozen, own, self._allowed, hidden
            )
        if saved != self._saved.get(0):
            self._saved.put(0, saved)
            self._state.recovery.save()

    def _restore(self, saved: SavedSandbox) -> None:
        jobs = [job.restored() for job in saved.jobs]
        self.services = {jobs[each].recipe.caller.step: jobs[each] for each in saved.services}
        self._attended = {ticket: jobs[each] for ticket, each in saved.attended.items()}
        if saved.box and TETHER in self._holder.inherited:
            self.instance = self._new_instance(KeeperClient.resume(self._holder, self._on_empty, saved.box.keeper))
            self._allowed, self._hidden_paths = (
                saved.box.credentials,
                HiddenPaths(set(map(os.fsdecode, saved.box.hidden)), {}),
            )
            self.instance.inherit(saved.box, [jobs[each] for each in saved.box.jobs])
        for job in jobs:
            if not (job.ended.is_set() or (self.instance and job in self.instance.jobs.values())):
                job.returncode = -signal.SIGKILL
                job.ended.set()

    async def _take_over(self) -> None:
        async with self.taking_turn():
            try:
                if self.instance:
                    await self.instance.take_over()
            except PgfsError as error:
                log.warning("the sandbox may show files as they were before a rollback: %s", error.cause)

    async def _end_with_client(self, ticket: int, job: Job) -> None:
        """Kills a command whose client has died during the takeover, when no daemon saw its connection close."""
        while ticket in self._attended and job.client and processes.is_alive(job.client):
            await trio.sleep(_CLIENT_CHECK_SECONDS)
        if job.client and self._attended.pop(ticket, None) and job.command:
            job.command.signal(signal.SIGKILL)

    async def _take_keeper(self) -> KeeperClient:
        """Starting Python is most of the time that a sandbox needs to start, so the next keeper is spawned ahead."""
        keeper, self._spare = self._spare, None
        if not keeper or keeper.has_died():
            keeper = await KeeperClient.spawn(self._holder, self._on_empty)
        self._nursery.start_soon(self._spawn_spare)
        return keeper

    async def _spawn_spare(self) -> None:
        with contextlib.suppress(OSError):
            async with self._turn:
                if not self._spare:
                    self._spare = await KeeperClient.spawn(self._holder, self._on_empty)

    def _adapted(self, recipe: CommandSpec) -> CommandSpec:
        """Removes secrets from the command's environment, and adds pgfs's variables.

        If restored processes had to move to a network of their own, the command joins them there.
        """
        assert self.instance
        hidden = {
            name.encode()
            for name in (*mount_plan.SECRET_VARIABLES, sessions.ACTOR, INSIDE, "PGFS_HOME", "SSH_AUTH_SOCK")
        }
        names = (entry.partition(b"=")[0] for entry in recipe.environment)
        hidden |= {name for name in names if credentials.is_hidden_variable(os.fsdecode(name), recipe.credentials)}
        own = {
            sessions.ACTOR: recipe.caller.actor or "",
            INSIDE: mount_plan.socket_directory(self._record, config.home()),
            "PGFS_HOME": config.home(),
        } | ({"SSH_AUTH_SOCK": credentials.AGENT_SOCKET} if recipe.ssh_agent else {})
        environment = [entry for entry in recipe.environment if entry.partition(b"=")[0] not in hidden]
        environment += [os.fsencode(f"{name}={value}") for name, value in own.items()]
        is_offline = recipe.is_offline or any(job.is_displaced for job in self.instance.jobs.values())
        return replace(recipe, environment=environment, is_offline=is_offline)

    def _on_empty(self) -> None:
        async def look() -> None:
            async with self.taking_turn():
                pass

        with contextlib.suppress(RuntimeError):  # the mount is ending
            self._nursery.start_soon(look)


async def _pass_on_signals(job: Job, client: Client) -> None:
    """Returns when the command ends. If the client leaves first, the command is killed."""

    async def pass_on() -> None:
        while member := job.command:
            for number in await client.more() or bytes([signal.SIGKILL]):
                if number < protocol.TO_GROUP:
                    member.signal(number)
                else:
                    with contextlib.suppress(OSError):
                        os.killpg(member.host_pid, number - protocol.TO_GROUP)
                if number == signal.SIGKILL:
                    return

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_on)
        await job.ended.wait()
        nursery.cancel_scope.cancel()
