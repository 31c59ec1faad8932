"""A mount that writes its branch."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Self

import trio
from msgspec.structs import replace

from pgfs.daemon.commit.committer import CommitPipeline
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.lease.catch_up import TreeUpdater
from pgfs.daemon.lease.lease_loop import LeaseLoop
from pgfs.daemon.lease.rescue_rejoin import RescueRejoin
from pgfs.daemon.live.programs import ProgramGuard
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.mount.branch import BranchMount, StartingPoint, find_starting_point, place_of
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.mount.requests import await_takeover
from pgfs.daemon.mount.writable_requests import WritableRequests
from pgfs.daemon.sandbox.checkpoint_restore import CheckpointRestore
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.services.database_service import DatabaseService
from pgfs.daemon.services.manager import Services
from pgfs.daemon.space.gc_schedule import GcSchedule
from pgfs.daemon.steps.step_service import StepService
from pgfs.errors import PgfsError, UnavailableError
from pgfs.model.measurements import Measurements
from pgfs.store.log import writers
from pgfs.store.log.writers import Writer
from pgfs.store.pg.database import Database

_CLOSING_SECONDS = 5


class WritableMount(BranchMount):
    """It has a spool and a committer, shares the lease with other writers, and runs steps, a sandbox and gc.

    Parts that are built early reach those built later through this class's private methods.
    """

    def __init__(self, core: MountCore, lease_database: Database, writer: Writer, start: StartingPoint) -> None:
        record, branch, state, filesystem = core.record, core.record.branch, core.state, core.filesystem
        bridge, database, invalidation, queries = core.bridge, core.database, core.invalidation, core.queries

        self._commits = CommitPipeline(
            core.server, writer, filesystem, core.holder, core.facts, core.background, core.connection
        )
        purges = PurgeInvalidation(branch, state, core.past.requests, bridge, database, self._forget_prompts)
        catch_up = TreeUpdater(
            filesystem, invalidation, purges, core.planner, bridge, core.trees, self._refresh_sandbox
        )
        new_writer = partial(_new_writer, core, lease_database)
        rescue = RescueRejoin(branch, state, self._commits, catch_up, new_writer, bridge, database)
        self._lease_loop = LeaseLoop(
            branch, filesystem, bridge, writer.membership, start.lease, catch_up, core.facts,
            invalidation, rescue, self._reload_policy,
        )  # fmt: skip
        super().__init__(core, lease_database, self._lease_loop)

        live = self._live = LiveBranch(
            record, self._commits, self._lease_loop, filesystem, invalidation, core.planner, bridge, database
        )
        steps = self._steps = StepService(
            record, core.server, state, core.attribution, live, queries, lambda: core.facts.now.last_purge or 0
        )
        self._gc_schedule = GcSchedule(branch, core.server, queries)
        sandbox = self._sandbox = Sandbox(
            record, core.server, core.holder, state, core.attribution, core.background, self._answer_sandboxed_hook,
            core.past.commands.waiting,
        )  # fmt: skip
        checkpoints = self._checkpoints = CheckpointRestore(record, sandbox, live, queries)
        services = self._services = Services(core, sandbox)
        self._databases = DatabaseService(core, services)
        programs = ProgramGuard(
            record, state, core.files, live, services, checkpoints, database,
            lambda: self._lease_loop.seen.has_company,
        )  # fmt: skip
        self._databases.open_steps = steps.running.numbers
        self._requests = WritableRequests(
            core, live, steps, sandbox, services, checkpoints, programs, purges, self._gc_schedule,
            self._update_siblings, super().answer,
        )  # fmt: skip

    @classmethod
    async def join(cls, core: MountCore, undo: contextlib.ExitStack) -> Self:
        """Adds to `undo` what leaves the branch again, for a mount that then fails."""
        lease_database = core.connections.lease
        await core.despite_outages(core.unlock_content)
        writer = await core.despite_outages(lambda: core.bridge.run(_new_writer(core, lease_database)))
        undo.callback(_abandon, core, writer)
        start = await core.despite_outages(lambda: find_starting_point(core, writer.membership))
        core.state.numbers.add(await core.despite_outages(core.reserve_inodes))
        start.show(core)
        mount = cls(core, lease_database, writer, start)
        await core.despite_outages(lambda: mount._steps.load(writer.id))
        return mount

    @property
    def tracks_steps(self) -> bool:
        return self._steps.tracks_steps

    @property
    def has_sandbox(self) -> bool:
        has_services = any(service.recipe for service in self._services.running())
        return bool(self._sandbox.instance) or has_services or self._databases.keeps_mount

    def measure(self) -> Measurements:
        measured, progress = super().measure(), self._core.state.queue.progress
        if self._lease_loop.is_overdue:  # the wait for the lease has a measurement of its own
            return replace(measured, backlog=replace(measured.backlog, problem=progress.problem, hint=progress.hint))
        return measured

    async def answer(self, request: protocol.Request, client: Client) -> object:
        if isinstance(request, protocol.DatabaseRequest):
            return await self._databases.answer(request)
        if isinstance(request, protocol.StopProcesses) and request.everything:
            self._databases.release_mount()
        return await self._requests.answer(request, client)

    def start(self) -> None:
        state, background = self._core.state, self._core.background
        self._commits.start()
        super().start()
        background.start_soon(state.queue.send_batches)
        background.start_soon(state.numbers.refill)
        self._steps.start()
        background.start_soon(self._gc_schedule.run)
        self._sandbox.start()
        self._services.host.start_watching()
        background.start_soon(self._databases.resume)

    @contextlib.asynccontextmanager
    async def between_changes(self) -> AsyncIterator[None]:
        async with self._services.changing(), self._sandbox.taking_turn(), self._live.taking_turn():
            yield

    @contextlib.asynccontextmanager
    async def unmounting(self) -> AsyncIterator[None]:
        async with self._services.changing():
            async with self._sandbox.taking_turn():
                running = [each for each in await self._services.processes() if each.pid and not each.is_server]
            if running:
                user = "its sandbox" if running[0].sandboxed else f"service {running[0].service}"
                raise PgfsError(
                    f"{self._core.record.path} is in use by {user}, where {running[0].command[:80]} is running.",
                    "end its processes with pgfs stop --all, or cut them off with pgfs unmount --force",
                )
            await self._services.stop(self._services.running())
            try:
                await self._live.drain()
            except UnavailableError as error:
                raise UnavailableError(error.cause, "pgfs unmount --force keeps the queue for the next mount") from None
            yield

    async def end_sandbox(self) -> None:
        try:
            async with self._services.changing():
                await self._services.stop([e for e in self._services.running() if e.data or not e.is_sandboxed])
        finally:
            with trio.move_on_after(_CLOSING_SECONDS, shield=True):
                await self._sandbox.close_instance()

    async def write_back(self) -> None:
        async with self._live.taking_turn():
            await self._live.write_back()

    async def _end_membership(self) -> None:
        await self._steps.reads.store_briefly()
        self._databases.close()
        await self._services.close()
        await self._commits.finish()

    def _reload_policy(self) -> None:
        self._steps.reload_soon()

    def _forget_prompts(self) -> None:
        self._steps.forget_prompts()

    def _refresh_sandbox(self, before: int, after: int, is_purge: bool) -> None:
        async def refresh() -> None:
            await self._core.invalidation.told()
            await self._checkpoints.follow_edit(before, after, is_purge)

        if self._sandbox.instance:
            self._core.background.start_soon(refresh)

    async def _answer_sandboxed_hook(self, request: protocol.Hook, client: Client) -> object:
        await await_takeover(self._core, request)
        return await self._steps.answer(request, client)


async def _new_writer(core: MountCore, lease_database: Database) -> Writer:
    record = core.record
    writer = await writers.join(core.database, record.branch, place_of(core), record.identity, core.facts.now.settled)
    writer.membership.database = lease_database
    return writer


def _abandon(core: MountCore, writer: Writer) -> None:
    with contextlib.suppress(PgfsError):
        core.bridge.call(writers.leave(core.database, writer))
