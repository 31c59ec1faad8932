"""Opens a mount's sandbox when a command needs it, closes it after its last process, and keeps its services."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable

import trio
from msgspec.structs import replace

from pgfs import config
from pgfs.agents import sessions
from pgfs.agents.attribution import Attribution
from pgfs.daemon import protocol
from pgfs.daemon.control import Answer, Client, ControlSocket
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox import plan
from pgfs.daemon.sandbox.box import Box
from pgfs.daemon.sandbox.credentials import Concealment
from pgfs.daemon.sandbox.jobs import Job
from pgfs.daemon.sandbox.link import Link
from pgfs.daemon.sandbox.members import Member
from pgfs.daemon.settings import Server
from pgfs.errors import PgfsError, RefusedError
from pgfs.model import credentials, paths
from pgfs.model.sandboxes import INSIDE, Process, Recipe


class Sandbox:
    nursery: trio.Nursery

    def __init__(
        self, record: Record, server: Server, attribution: Attribution, answer: Answer, fails_closed: Callable[[], bool]
    ) -> None:
        """`answer` is for requests from inside."""
        self._record, self._server, self._attribution = record, server, attribution
        self._answer, self._fails_closed = answer, fails_closed
        self._turn = trio.Lock()
        self._control: ControlSocket | None = None
        self._spare: Link | None = None
        self._allowed: tuple[str, ...] = ()
        self._concealed = Concealment(set(), {})
        self.box: Box | None = None
        self.services: dict[int | None, Job] = {}
        """The latest job of each, by its step."""

    @contextlib.asynccontextmanager
    async def taking_turn(self) -> AsyncIterator[None]:
        async with self._turn:
            try:
                yield
            finally:
                if self.box and await self.box.is_empty():
                    await self.close_box()

    async def opened(self, recipe: Recipe) -> Box:
        """Call within a turn."""
        concealed = await trio.to_thread.run_sync(plan.concealment, recipe)
        if self.box and not self.box.link.is_open:
            await self.close_box()
        if self.box and (difference := await trio.to_thread.run_sync(self._difference, recipe, concealed)):
            if not await self.box.is_empty():
                raise RefusedError(
                    f"This branch's sandbox is running, and {difference}.",
                    "its runs share their files: end it with pgfs stop --all, or use a fork with --branch",
                )
            await self.close_box()
        if not self.box:
            record, self._allowed, self._concealed = self._record, recipe.credentials, concealed
            planned = await trio.to_thread.run_sync(plan.plan, record, self._server, recipe, concealed)
            plan.furnish(record, self._fails_closed())
            if not self._control:
                self._control = ControlSocket(record, plan.socket_directory(record, plan.inside_directory(record)))
                self.nursery.start_soon(self._control.serve, self._answer)
            self.box = Box(await self._take_keeper(), self._attribution, self.nursery, record.directory / "output")
            await self.box.open(planned)
        await self.box.show(recipe.places)
        return self.box

    def _difference(self, recipe: Recipe, concealed: Concealment) -> str | None:
        """Between the credentials that the open box shows, and those that this command is to see."""
        if recipe.credentials != self._allowed:
            return f"was started with {' '.join(f'--credentials {n}' for n in self._allowed) or 'no --credentials'}"
        path = self._concealed.leaves_open(concealed)
        return path and f"does not hide {paths.from_disk(path)}"

    async def close_box(self) -> None:
        if box := self.box:
            await box.close()
            self.box = None

    async def launch(self, recipe: Recipe, client: Client) -> Process | int:
        given = await client.descriptors()
        streams, masters = given[:3], given[3:]
        try:
            try:
                async with self._turn:
                    if recipe.is_service:
                        return await self.start_service(recipe)
                    box = await self.opened(recipe)
                    await box.forget_ended_jobs()
                    member = await box.start(job := await box.new_job(self._adapted(recipe)), streams)
            except PgfsError:
                self._on_empty()
                raise
            finally:
                for descriptor in streams:
                    os.close(descriptor)
            await client.send(protocol.encode_result(None))
            code = await _attend(job, member, client)
            async with self.taking_turn():  # so that whoever asks next finds it closed, if that was its last process
                pass
            if masters:  # or whatever it has left running would fail at its next write
                await client.send(protocol.encode_result(code))
                await client.more()
                box.log_from(job, masters.pop())
            return code
        finally:
            for descriptor in masters:
                os.close(descriptor)

    async def start_service(self, recipe: Recipe) -> Process:
        """Call within a turn."""
        box = await self.opened(recipe)
        job = await box.new_job(self._adapted(recipe))
        (output, writing), null = os.pipe(), os.open(os.devnull, os.O_RDONLY)
        box.log_from(job, output)
        try:
            member = await box.start(job, [null, writing, writing])
        finally:
            os.close(null)
            os.close(writing)
        self.services[recipe.caller.step] = job
        return await trio.to_thread.run_sync(job.describe, member)

    async def processes(self) -> list[Process]:
        """Oldest first, and then the services that have ended."""
        found = await self.box.describe(sorted(await self.box.members(), key=lambda m: m.ticks)) if self.box else []
        running = {process.service for process in found}
        return found + [job.describe(None) for step, job in self.services.items() if step not in running]

    async def stop(self, request: protocol.StopProcesses, only_own: bool) -> list[Process]:
        """With all that descends from them. A service that is named, or whose process is, does not start again."""
        async with self.taking_turn():
            known = await self.processes()
            wanted = [("process", pid, [p for p in known if p.pid == pid]) for pid in request.pids]
            wanted += [("service", step, [p for p in known if p.service == step]) for step in request.services]
            for noun, number, _ in (each for each in wanted if not each[2]):
                raise PgfsError(f"The sandbox has no {noun} {number}.", "pgfs ps")
            chosen = known if request.everything else [process for _, _, found in wanted for process in found]
            if only_own and (other := next((p for p in chosen if p.actor != request.caller.actor), None)):
                raise RefusedError(f"{request.caller.actor} may not stop what {other.actor} started.", "ask a person")
            for process in chosen:
                self.services.pop(process.service, None)
            if not (box := self.box):
                return chosen
            async with box.frozen():
                doomed = {process.host_pid for process in chosen}
                for member in (found := await box.members()):
                    doomed.update([member.host_pid] * (member.parent in doomed))
                stopped = await box.describe(found := [member for member in found if member.host_pid in doomed])
                await box.kill(found)
            return stopped + [process for process in chosen if process.pid is None]

    async def _take_keeper(self) -> Link:
        """Python's start is most of a sandbox's, so the next keeper is spawned ahead."""
        link, self._spare = self._spare, None
        if not link or link.has_died():
            await (link := Link(self._on_empty)).spawn()
        self.nursery.start_soon(self._spawn_spare)
        return link

    async def _spawn_spare(self) -> None:
        with contextlib.suppress(OSError):
            async with self._turn:
                if not self._spare:
                    await (link := Link(self._on_empty)).spawn()
                    self._spare = link

    def _adapted(self, recipe: Recipe) -> Recipe:
        """A command joins restored processes in the network that they had to move to."""
        assert self.box
        hidden = {
            name.encode() for name in (*plan.SECRET_VARIABLES, sessions.ACTOR, INSIDE, "PGFS_HOME", "SSH_AUTH_SOCK")
        }
        names = (entry.partition(b"=")[0] for entry in recipe.environment)
        hidden |= {name for name in names if credentials.is_hidden_variable(os.fsdecode(name), recipe.credentials)}
        own = {
            sessions.ACTOR: recipe.caller.actor or "",
            INSIDE: plan.socket_directory(self._record, config.home()),
            "PGFS_HOME": config.home(),
        } | ({"SSH_AUTH_SOCK": credentials.AGENT_SOCKET} if recipe.ssh_agent else {})
        environment = [entry for entry in recipe.environment if entry.partition(b"=")[0] not in hidden]
        environment += [os.fsencode(f"{name}={value}") for name, value in own.items()]
        is_offline = recipe.is_offline or any(job.is_displaced for job in self.box.jobs.values())
        return replace(recipe, environment=environment, is_offline=is_offline)

    def _on_empty(self) -> None:
        async def look() -> None:
            async with self.taking_turn():
                pass

        with contextlib.suppress(RuntimeError):  # the mount is ending
            self.nursery.start_soon(look)


async def _attend(job: Job, member: Member | None, client: Client) -> int:
    """Passes on signals until the command ends. It does not outlive its client."""

    async def pass_on() -> None:
        while member:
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
    return job.returncode
