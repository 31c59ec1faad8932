"""A running sandbox, from its first process to the end of its last."""

import errno
import os
import shlex
from collections.abc import AsyncIterator, Callable, Container, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from pgfs.agents.attribution import Attribution
from pgfs.daemon.sandbox import process_table
from pgfs.daemon.sandbox.jobs import Job, OutputCopier
from pgfs.daemon.sandbox.keeper_client import KeeperClient, KeeperError
from pgfs.daemon.sandbox.process_table import SandboxProcess
from pgfs.daemon.sandbox.saved_state import SavedInstance
from pgfs.errors import CommandNotExecutableError, CommandNotFoundError, PgfsError
from pgfs.model import paths
from pgfs.model.sandboxes import CommandSpec, Place, Process
from pgfs.processes import Birth


class SandboxInstance:
    """One keeper and its jobs. Call open() on a new one, or inherit() on one that the last daemon left."""

    def __init__(
        self,
        keeper: KeeperClient,
        attribution: Attribution,
        outputs: OutputCopier,
        nursery: trio.Nursery,
        save: Callable[[], None],
        waiting: Container[int],
    ) -> None:
        """`save` is called after each change that the next daemon must know of."""
        self._attribution, self._outputs, self._nursery, self._save = attribution, outputs, nursery, save
        self._waiting, self.is_frozen = waiting, False
        self.keeper = keeper
        self.jobs: dict[int, Job] = {}
        self.places: list[Place] = []
        self.former: list[str] = []
        """Where the keeper has moved the overlays that a rollback replaced."""

    async def open(self, plan: dict[str, object]) -> None:
        await self.keeper.start(plan, self._nursery)
        self._attribution.keeper = self.keeper.pid
        self._save()
        await self.keeper.ask("build")

    def inherit(self, saved: SavedInstance, jobs: list[Job]) -> None:
        """Call take_over() next."""
        self.places, self.former, self.is_frozen = saved.places, list(map(os.fsdecode, saved.former)), saved.is_frozen
        self.jobs = {job.tag: job for job in jobs}
        self._attribution.keeper = self.keeper.pid
        self._attribution.jobs = {job.tag: job.recipe.caller for job in jobs}

    async def take_over(self) -> None:
        """Kills the jobs that the last daemon had half started. If it had frozen the processes, renews the overlay."""
        self._nursery.start_soon(self.keeper.listen)
        for job in self.jobs.values():
            if job.leader:
                self._nursery.start_soon(self._await_end, job, job.leader)
        starting = {tag for tag, job in self.jobs.items() if job.is_starting}
        await self.kill([member for member in await self.members() if member.tag in starting])
        if self.is_frozen:
            try:
                async with self.frozen():
                    await self.renew()
            finally:
                process_table.thaw(await self.members())

    async def close(self) -> None:
        await self.keeper.close()
        self._attribution.keeper, self._attribution.jobs = None, {}

    async def show(self, places: list[Place]) -> None:
        """Bind-mounts parts of the branch at these paths of the sandbox."""
        spelled = [(os.fsdecode(place.path), os.fsdecode(place.part)) for place in places]
        await self.keeper.ask("show", spelled, bool(self.jobs))
        self.places = list(dict.fromkeys([*self.places, *places]))

    async def new_job(self, recipe: CommandSpec) -> Job:
        job = Job(recipe, await self.keeper.ask("open_job", recipe.is_offline))
        self.jobs[job.tag], self._attribution.jobs[job.tag] = job, recipe.caller
        self._save()
        return job

    async def start(self, job: Job, streams: list[int]) -> SandboxProcess | None:
        """Returns the command's process, unless it has ended already."""
        recipe = job.recipe
        job.note_streams(streams)
        arguments = job.tag, recipe.command, recipe.environment, recipe.directory, recipe.umask
        try:
            job.leader, pid = await self.keeper.ask("start", *arguments, descriptors=streams)
        except KeeperError as error:
            raise _failure(error, recipe) from None
        self._nursery.start_soon(self._await_end, job, job.leader)
        job.command = next((member for member in await self.members() if member.pid == pid), None)
        job.is_starting = False
        self._save()
        return job.command

    def log_from(self, job: Job, descriptor: int) -> None:
        """Copies the descriptor's output to the job's log, and closes the descriptor at its end."""
        self._outputs.add(descriptor, self.log_of(job))

    def log_of(self, job: Job) -> Path:
        job.log = self._outputs.log_of(job.recipe)
        return job.log

    async def is_empty(self) -> bool:
        """Whether no process is left. It waits for the commands' return codes, which closing the sandbox would lose."""
        if await self.members():
            return False
        for job in [job for job in self.jobs.values() if job.leader]:
            await job.ended.wait()
        return not await self.members()  # a process that changed parents during the first look was missed

    async def members(self) -> list[SandboxProcess]:
        """Its processes, without pgfs's own."""
        if not self.keeper.is_open:
            return []
        leaders = self._leaders()
        return [
            each for each in await trio.to_thread.run_sync(process_table.of, self.keeper.pid) if each.pid not in leaders
        ]

    def births_of(self, job: Job) -> list[Birth]:
        """The job's processes at this very moment, parents first."""
        found = process_table.of(self.keeper.pid) if self.keeper.is_open and self.jobs.get(job.tag) is job else []
        return [(each.ticks, each.host_pid) for each in found if each.tag == job.tag and each.pid != job.leader]

    async def describe(self, found: Iterable[SandboxProcess]) -> list[Process]:
        known = [(self.jobs[member.tag], member) for member in found if member.tag in self.jobs]
        return await trio.to_thread.run_sync(lambda: [job.describe(member) for job, member in known])

    async def kill(self, doomed: list[SandboxProcess]) -> None:
        await trio.to_thread.run_sync(process_table.kill, self.keeper.pid, doomed)

    @asynccontextmanager
    async def frozen(self) -> AsyncIterator[list[SandboxProcess]]:
        """Stops all processes with SIGSTOP during the block. Yields those that were running."""
        self.is_frozen, stopped = True, []
        self._save()
        try:
            stopped = await trio.to_thread.run_sync(
                process_table.freeze, self.keeper.pid, self._leaders(), self._waiting
            )
            yield stopped
        finally:
            process_table.thaw(stopped)
            self.is_frozen = False
            self._save()

    async def renew(self) -> None:
        """Moves the processes to a new overlay, after its layer has changed. Call while they are frozen."""
        self.former = await self.keeper.ask("renew")

    async def stand_in_for(self, former: list[str]) -> None:
        """Before a restore, provides the former overlays' paths that the saved processes refer to."""
        await self.keeper.ask("stand_in_for", former)
        self.former = former

    async def forget_ended_jobs(self) -> None:
        alive = {member.tag for member in await trio.to_thread.run_sync(process_table.of, self.keeper.pid)}
        for tag in self.jobs.keys() - alive if None not in alive else ():
            del self.jobs[tag], self._attribution.jobs[tag]
            self._save()
            await self.keeper.ask("close_job", tag)

    async def _await_end(self, job: Job, leader: int) -> None:
        job.returncode, job.leader = await self.keeper.ended(leader), None
        job.ended.set()
        self._save()

    def _leaders(self) -> set[int]:
        return {job.leader for job in self.jobs.values() if job.leader}


def _failure(error: KeeperError, recipe: CommandSpec) -> PgfsError:
    program, reason = shlex.quote(paths.as_text(recipe.command[0])), os.strerror(error.number)
    if error.subject == "directory":
        return PgfsError(f"Cannot enter {paths.as_text(recipe.directory)} in the sandbox: {reason}.", "start elsewhere")
    if error.subject != "command":
        return error
    if error.number == errno.ENOENT:
        cause = f"There is no command {program} in the sandbox, or no interpreter for it."
        return CommandNotFoundError(cause, "check its name and PATH; for shell syntax, use sh -c")
    return CommandNotExecutableError(f"Cannot run {program}: {reason}.", "check that it is executable")
