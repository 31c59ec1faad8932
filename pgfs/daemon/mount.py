"""One mount, from joining its branch to the last commit."""

import contextlib
import logging
import math
import os
import signal
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

import trio

from pgfs import processes
from pgfs.agents.attribution import Attribution
from pgfs.config import Limits
from pgfs.daemon import apparmor, health, mount_table, registry
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.commit.committer import CommitPipeline
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client, ControlSocket
from pgfs.daemon.lease.branch_session import BranchSession
from pgfs.daemon.lease.catch_up import CatchUp
from pgfs.daemon.lease.rescue_rejoin import note_rescue
from pgfs.daemon.live.kernel_invalidation import KernelInvalidation
from pgfs.daemon.live.node_handover import HandoverPlanner
from pgfs.daemon.live.open_files import OpenFiles
from pgfs.daemon.live.programs import ProgramGuard
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.live.watchers import Watchers
from pgfs.daemon.past_directory import PastDirectory
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox.checkpoint_restore import CheckpointRestore
from pgfs.daemon.sandbox.command_relay import relay
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.space import disk_watch, gc_roots
from pgfs.daemon.space.gc_schedule import GcSchedule
from pgfs.daemon.steps.step_service import StepService
from pgfs.daemon.subprocesses import Server
from pgfs.daemon.takeover import recovery as takeover
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.daemon.takeover.upgrade import Upgrades
from pgfs.errors import DamageError, PgfsError, RefusedError, UnavailableError, UsageError
from pgfs.fuse.event_replies import EventReplies
from pgfs.fuse.notifier import Notifier
from pgfs.fuse.session import FuseSession
from pgfs.history.edits import rollback
from pgfs.history.edits.rollback import summarised
from pgfs.model.clock import as_datetime, as_microseconds
from pgfs.model.operations import ROOT
from pgfs.model.reports import Backlog, Rollback
from pgfs.model.sandboxes import INSIDE, Confinement
from pgfs.store import workspaces
from pgfs.store.content import keyring
from pgfs.store.content.disk_cache import DiskCache
from pgfs.store.log import rescues
from pgfs.store.log.batches import AFTER_MISSING_HISTORY
from pgfs.store.pg.database import Database, persist
from pgfs.store.pg.migrations import migrate, require_reachable
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.store.pins import Pin
from pgfs.store.trees import Trees
from pgfs.store.workspaces import Head
from pgfs.vfs import inode_numbers
from pgfs.vfs.callers import Callers
from pgfs.vfs.filesystem import Filesystem
from pgfs.vfs.gate import Gate, patiently
from pgfs.vfs.loader import Loader
from pgfs.vfs.queue import Queue
from pgfs.vfs.recovery_log import RecoveryLog
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

_STATEMENT_SECONDS = 120
_STOPPING_SECONDS = 5
_PAST_CONNECTIONS = 2
_BRIEF_COMMIT, _FORGETTING_SECONDS = 0.005, 0.1
_OUTAGE_SECONDS, _STEADY_SECONDS = 0.2, 0.01
_INQUIRY_SECONDS = 2


class Mount:
    def __init__(self, record: Record, server: Server, limits: Limits, holder: HolderClient) -> None:
        self._record, self._server, self._limits, self._holder = record, server, limits, holder
        self._is_takeover = takeover.CONNECTION in holder.inherited
        self._bridge = Bridge()
        self._database = Database(server.dsn(), _STATEMENT_SECONDS, plans_once=True)
        self._past_database = Database(server.dsn(), _STATEMENT_SECONDS, _PAST_CONNECTIONS, plans_once=True)
        self._database.key = self._past_database.key = server.key
        self._past_database.ciphers = self._database.ciphers
        self._attendance: BranchSession | None = None
        self._writing: CommitPipeline | None = None
        self._pin: Pin | None = None
        self._live: LiveBranch | None = None
        self._oversight: StepService | None = None
        self._attribution = Attribution(record.branch.workspace_uuid)
        self._upgrades, self._next_python = Upgrades(self._hand_over), ""
        self._pruning, self._taking_over = trio.CancelScope(), trio.CancelScope()
        self._joined, self._finished = trio.Event(), trio.Event()

    async def run(self, ready: Callable[[], None]) -> None:
        """Raises if it cannot mount. Returns when it is unmounted."""
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            self._build()
            if self._is_takeover:
                self._state.gate.close()
                self._state.queue.suspend()
                self._connect()
            else:
                await self._mount()
            async with trio.open_nursery() as answering:
                answering.start_soon(self._control.serve, self._answer)
                async with trio.open_nursery() as self._background:
                    self._background.start_soon(self._stop_on, signals)
                    self._background.start_soon(disk_watch.run)
                    await self._background.start(self._state.loader.run_guesses)
                    if notifier := self._facts.now.notifier:
                        await self._background.start(takeover.end_notifier, notifier, self._notifier)
                    if not self._is_takeover:
                        self._start_work()
                    self._background.start_soon(self._come_up, ready)
                    await self._session.serve()
                    if self._next_python:
                        self._leave_to_upgrade()
                    await self._finish()
                    self._background.cancel_scope.cancel()
                await self._control.close()
                self._finished.set()
        self._bridge.call(self._database.close())
        self._bridge.call(self._past_database.close())

    def _build(self) -> None:
        """All that answers the kernel. It needs no database, so a takeover bounds its waits as any outage does."""
        record, branch, holder = self._record, self._record.branch, self._holder
        self._cache = DiskCache.of(self._database, branch, self._limits)
        self._trees = Trees(self._database, branch.workspace_id, cache=self._cache)
        recovered, gate = takeover.recovered(holder), Gate(self._limits.stall_seconds)
        queue = Queue(None, recovered.head, recovered.head_at, self._limits, self._request_commit)
        recovery = RecoveryLog(queue, recovered.tables, partial(holder.keep, takeover.RECOVERY_LOG))
        loader = Loader(self._bridge, self._trees, (), queue, gate)
        inodes, callers = inode_numbers.InodeNumbers(self._reserve_inodes), Callers(self._attribution)
        state = self._state = MountState(gate, queue, loader, inodes, callers, self._limits, recovery)
        self._facts = takeover.MountFacts(recovery)
        self._facts.note(is_spool_too_long=recovered.is_withdrawn or self._facts.now.is_spool_too_long)
        queue.last_rescue, state.stale.drops_absences = self._facts.now.last_rescue, self._facts.now.drops_absences
        self._filesystem = Filesystem(state)
        self._past = PastDirectory(record, state, self._bridge, self._past_database, self._limits, self._cache)
        self._forgetting = PurgeInvalidation(
            branch, state, self._past.requests, self._attribution, self._bridge, self._database
        )
        self._notifier, self._pruner = (Notifier(self._descriptor, holder.lifeline, state.nodes.node) for _ in range(2))
        self._files = OpenFiles(self._filesystem)
        self._planner = HandoverPlanner(state, self._files, self._bridge, self._database, branch.workspace_id)
        self._telling = KernelInvalidation(record.path, state, self._notifier)
        self._simulation, self._notifier.on_pid = EventReplies(state), self._note_notifier
        self._watchers = Watchers(
            record.path, state, self._files, self._telling, self._simulation, self._bridge, self._trees
        )
        self._filesystem.on_swap = self._watchers.announce
        for notices in state.stale.inherited(self._filesystem.directories.open_inodes()):
            self._telling.tell_soon(notices)
        recovery.rewrite()

    async def _mount(self) -> None:
        record, attendance = self._record, self._new_attendance()
        try:
            await self._join(attendance)
            await self._attach(attendance)
            await self._load_root()
            registry.directory_of(record.key)
            record.ending.unlink(missing_ok=True)
            with apparmor.explaining(record.path), _unwritable_afterwards(record.path):
                self._connect()
        except BaseException:
            if attendance:
                attendance.abandon()
            raise
        registry.write(record)
        if mounted := mount_table.at(record.path):
            self._files.device = mounted.device_number
        self._facts.note(device=self._files.device)

    def _connect(self) -> None:
        record = self._record
        self._control = ControlSocket(record, self._holder)
        # One that follows a branch refuses changes itself, since the kernel raises no events in a read-only mount.
        options = [*record.options, *["ro"] * (record.at is not None)]
        source, inherited = registry.source_prefix() + record.key, takeover.connection(self._holder, self._facts)
        self._session = FuseSession(
            self._filesystem, self._past.requests, self._simulation, record.path, source, options, inherited
        )
        self._files.device = self._facts.now.device

    def _new_attendance(self) -> BranchSession | None:
        if self._record.at is not None:
            return None
        return BranchSession(self._record, self._server, self._bridge, self._database, self._holder, self._facts)

    async def _join(self, attendance: BranchSession | None) -> None:
        """Asks the database for all that the tree needs. After an outage, call it again."""
        state, run, database, workspace = (
            self._state,
            self._bridge.run,
            self._database,
            self._record.branch.workspace_id,
        )
        await run(keyring.unlocked(database, workspace))
        if self._cache:
            await run(self._cache.open(database))
        head, head_at, rescued = self._record.at or 0, 0, None
        if attendance:
            await attendance.join()
            head, head_at = attendance.standing.head, as_microseconds(attendance.standing.head_at)
        if self._is_takeover:  # it starts from the tree that the kernel has, and catches up as with another mount
            head, head_at = state.queue.head, state.queue.head_at
            if (writer := self._facts.now.writer) and (
                rescued := await run(rescues.of_writer(database, workspace, writer))
            ):
                head, head_at = rescued.head, as_microseconds(rescued.head_at)
            if attendance:  # before a waiting fsync takes that tree for committed
                state.queue.set_halted(not await attendance.has_history(Head(head, as_datetime(head_at))))
        view, writing = await run(self._trees.view(head)), attendance and attendance.writing
        state.numbers.add(await self._reserve_inodes() if writing else inode_numbers.UNSTORED)
        if self._record.at is not None:
            self._pin = Pin(database, workspace, self._record.at)
            await run(self._pin.place())
        if rescued:
            note_rescue(state, rescued)
        state.queue.start(writing.writer.spool if writing else None, head, head_at)
        state.loader.switch(view)

    async def _attach(self, attendance: BranchSession | None) -> None:
        if attendance:
            following = CatchUp(
                self._filesystem, self._telling, self._forgetting, self._planner, self._bridge, self._trees
            )
            attendance.attach(self._filesystem, following)
            if writing := attendance.writing:
                oversight = self._oversee(attendance, writing)
                await self._despite_outages(lambda: oversight.load(attendance.member))
                self._filesystem.await_commit = lambda: writing.committer.await_reply(_BRIEF_COMMIT, self._descriptor())
            self._attendance, self._writing = attendance, writing

    def _start_work(self) -> None:
        self._background.start_soon(self._past.tidy, self._descriptor, self._holder.lifeline)
        self._state.tree.expect(ROOT)
        self._background.start_soon(self._prune)
        self._background.start_soon(self._watchers.run)
        self._background.start_soon(self._telling.keep_telling)
        if self._record.at is not None:
            self._background.start_soon(self._forgetting.follow_purges, self._telling)
        if self._attendance:
            self._attendance.start(self._background)
        if self._oversight and self._writing:
            self._background.start_soon(self._state.queue.send_batches)
            self._background.start_soon(self._state.numbers.refill)
            self._oversight.start(self._background)
            self._background.start_soon(self._schedule.keep_time)
            self._sandbox.start(self._background)

    async def _come_up(self, ready: Callable[[], None]) -> None:
        await self._session.connected.wait()
        self._holder.keep(takeover.CONNECTION, self._descriptor())
        self._state.recovery.save()
        self._holder.note_serving()
        self._background.start_soon(self._holder.watch, lambda: self._background.start_soon(self._stop))
        if self._is_takeover:
            with self._taking_over:
                await self._take_over()
        else:
            await self._telling.probe()
            self._facts.save(drops_absences=self._state.stale.drops_absences)
            self._joined.set()
            log.info("mounted %s at %s", self._record.branch, self._record.path)
        ready()
        self._background.start_soon(self._upgrades.watch)
        while self._state.gate.waiting:
            await trio.sleep(_STEADY_SECONDS)
        self._holder.note_steady()

    async def _take_over(self) -> None:
        attendance = self._new_attendance()
        try:
            await takeover.release_spools(self._holder, self._record.branch, self._facts, self._state.queue.head)
            await self._despite_outages(lambda: self._bridge.run(migrate(self._database)))
            await self._despite_outages(lambda: self._join(attendance))
            await self._attach(attendance)
        except PgfsError as error:
            log.error("cannot take over: %s", error.cause)
            self._holder.dismiss(f"Its daemon ended, and the next could not take over. {error.cause}")
            os._exit(1)  # the dead mount stays, so that nothing is written beneath it and `status` can say why
        self._start_work()
        if attendance:
            await attendance.sharing.look()
        for inode in {handle.inode for handle in self._state.handles.values() if handle.written}:
            # Nobody waits for a close, so later calls would overtake one that had to load this.
            with contextlib.suppress(OSError, PgfsError):
                await self._state.gate.wait(partial(patiently, self._state.tree.attributes, inode))
        self._state.gate.open()
        self._joined.set()
        log.info("took over %s", self._record.path)
        await self._telling.told()

    async def _despite_outages(self, work: Callable[[], Awaitable[None]]) -> None:
        """A mount that programs are using waits for its database. A new one fails."""
        while True:
            try:
                await work()
            except UnavailableError as error:
                if not self._is_takeover:
                    raise
                if error.cause != self._state.queue.problem:
                    log.warning("%s", error.cause)
                self._state.queue.problem, self._state.queue.hint = error.cause, error.hint
                await trio.sleep(_OUTAGE_SECONDS)
            else:
                self._state.queue.problem = self._state.queue.hint = None
                return

    async def _hand_over(self, python: str, migrations: int | None) -> None:
        """No command is cut off in the middle of a change, and the requests that were read are answered first."""
        if self._state.queue.is_halted or (self._attendance and self._attendance.sharing.standing.is_deleted):
            raise UnavailableError(
                f"The mount goes on with the old pgfs, since the new one cannot serve it. {self._state.queue.problem}",
                AFTER_MISSING_HISTORY,
            )
        if migrations:
            await self._bridge.run(require_reachable(self._database, migrations))
        async with contextlib.AsyncExitStack() as turns:
            if self._live:
                await turns.enter_async_context(self._sandbox.taking_turn())
                await turns.enter_async_context(self._live.taking_turn())
            self._next_python = python
            self._session.stop()
            await self._finished.wait()  # which comes only if it was being unmounted already
        raise PgfsError(f"{self._record.path} has been unmounted.", "pgfs status")

    def _leave_to_upgrade(self) -> None:
        log.info("leaving the mount to the pgfs of %s", self._next_python)
        self._state.recovery.save()
        self._holder.hand_over(self._next_python)
        os._exit(0)

    def _request_commit(self, version: int) -> None:
        recovery = self._state.recovery
        if self._writing and recovery.is_in_doubt:
            recovery.postponed.append(partial(self._writing.request, version))
            trio.lowlevel.current_trio_token().run_sync_soon(recovery.end)
        elif self._writing:
            self._writing.request(version)

    async def _reserve_inodes(self) -> range:
        database, workspace = self._database, self._record.branch.workspace_id
        return await self._bridge.run(
            persist(lambda: workspaces.reserve_inodes(database, workspace, inode_numbers.BLOCK))
        )

    def _note_notifier(self, pid: int | None) -> None:
        self._simulation.expect(pid)
        self._facts.save(notifier=processes.birth_of(pid) if pid else None)

    def _descriptor(self) -> int:
        return self._session.descriptor()

    def _oversee(self, attendance: BranchSession, writing: CommitPipeline) -> StepService:
        record, bridge, database = self._record, self._bridge, self._database
        sharing, following = attendance.sharing, attendance.following
        self._live = LiveBranch(
            record, writing, sharing, self._filesystem, self._telling, self._planner, bridge, database
        )
        self._oversight = StepService(
            record, self._state, self._attribution, self._live, BackgroundQueries(bridge, database)
        )
        self._errands = BackgroundQueries(bridge, database)
        self._schedule = GcSchedule(record.branch, self._server, self._errands)
        guarding = self._oversight.guarding
        guarding.on_bulk_deletion = self._live.rehearse_rollback
        self._sandbox = Sandbox(
            record,
            self._server,
            self._holder,
            self._state.recovery,
            self._attribution,
            self._answer_inside,
            lambda: guarding.policy.fail_closed,
        )
        self._rewinding = CheckpointRestore(record, self._sandbox, self._live, BackgroundQueries(bridge, database))
        self._programs = ProgramGuard(
            record,
            self._state,
            self._files,
            self._live,
            self._sandbox,
            self._rewinding,
            database,
            lambda: sharing.standing.has_company,
        )
        sharing.on_policy, following.on_change = self._oversight.reload_soon, self._follow_with_sandbox
        self._forgetting.on_forgotten = self._oversight.running.saved.note_hosts
        return self._oversight

    def _follow_with_sandbox(self, before: int, after: int, is_purge: bool) -> None:
        async def follow() -> None:
            await self._telling.told()
            await self._rewinding.follow_edit(before, after, is_purge)

        if self._sandbox.box:
            self._background.start_soon(follow)

    async def _load_root(self) -> None:
        """Commands look at the mount point, also those that are for when the database is away."""
        try:
            await self._state.gate.perform(self._state.tree.attributes, ROOT)
        except OSError as error:
            raise UnavailableError(f"Cannot mount, since {error.strerror}.", "pgfs doctor") from None

    async def _prune(self) -> None:
        """The kernel would keep inodes for as long as it has memory, and each costs the daemon some too."""
        with self._pruning, contextlib.suppress(PgfsError, OSError):
            while await self._pruner.prune(await self._state.known.surplus()):
                await trio.sleep(_FORGETTING_SECONDS)

    async def _stop_on(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            log.info("unmounting on %s", signal.Signals(number).name)
            await self._stop()

    async def _stop(self) -> None:
        """Cuts off whoever still uses the mount."""
        self._state.gate.hurry(_STOPPING_SECONDS)
        with trio.move_on_after(_STOPPING_SECONDS):
            await self._joined.wait()
        if self._live and self._attendance:
            with trio.move_on_after(_STOPPING_SECONDS):
                await self._sandbox.close_box()
        if self._live and self._attendance and not self._session.is_closed:
            with trio.move_on_after(self._limits.stall_seconds), contextlib.suppress(PgfsError):
                async with self._live.taking_turn():
                    await self._live.write_back()
        self._session.stop()

    async def _finish(self) -> None:
        self._holder.dismiss()
        self._taking_over.cancel()
        self._pruning.cancel()
        self._telling.stop()
        self._watchers.stop()
        await self._notifier.close()
        await self._pruner.close()
        await self._past.close()
        self._session.close()
        if (mounted := mount_table.at(self._record.path)) and mounted.device_number == self._files.device:
            try:
                mount_table.unmount(self._record.path, lazily=True)
            except PgfsError as error:
                log.error("%s", error.cause)
        if self._cache:
            await trio.to_thread.run_sync(self._cache.close)
        if self._pin:
            await self._bridge.run(self._pin.remove())
        if self._attendance:
            with contextlib.suppress(OSError):
                await self._state.gate.perform(self._filesystem.finish_versions, "close")
            await self._attendance.leave()
        log.info("unmounted %s", self._record.path)

    async def _await_takeover(self, request: protocol.Request) -> None:
        """A command waits as in any outage. Whoever must not wait is answered once there is something to say."""
        queue = self._state.queue
        match request:
            case protocol.Attend():  # its command would be killed if it left
                await self._joined.wait()
            case protocol.Describe() | protocol.Measure() | protocol.Probe() | protocol.Unmount(force=True):
                with trio.move_on_after(_INQUIRY_SECONDS):
                    while not (self._joined.is_set() or queue.problem):
                        await trio.sleep(_STEADY_SECONDS)
                return
            case protocol.Hook() | protocol.Drain(seconds=float() | int()):
                with trio.move_on_after(_INQUIRY_SECONDS):
                    await self._joined.wait()
            case _:
                with trio.move_on_after(self._limits.stall_seconds):
                    await self._joined.wait()
        if not self._joined.is_set():
            raise UnavailableError(queue.problem or "The mount is still being taken over.", queue.hint or "pgfs status")

    async def _answer(self, request: protocol.Request, client: Client) -> object:
        if not self._joined.is_set():
            await self._await_takeover(request)
        if isinstance(request, protocol.Measure | protocol.Drain | protocol.Unmount):
            workspace = self._record.branch.workspace_id
            await health.forget_deleted_rescue(self._bridge, self._database, self._state.queue, workspace)
        match request:
            case protocol.Describe():
                dsn = None if self._server.private else self._server.dsn().reveal()
                tracks_steps = bool(self._oversight and self._oversight.tracks_steps)
                has_sandbox = bool(self._live and self._sandbox.box)
                member = str(self._attendance.member) if self._attendance else None
                return protocol.Description(
                    os.getpid(), dsn, self._state.queue.backlog(), tracks_steps, has_sandbox, member, protocol.VERSION
                )
            case protocol.Upgrade():
                await self._upgrades.switch_to(os.fsdecode(request.python))
                return None
            case protocol.Measure():
                return health.measure(self._state, self._attendance.sharing if self._attendance else None, self._cache)
            case protocol.Probe():
                return await health.probe(self._bridge, self._database, request.seconds)
            case protocol.Drain():
                if self._live:
                    excused = [DamageError] if request.seconds else []
                    with trio.move_on_after(request.seconds or math.inf), contextlib.suppress(*excused):
                        await self._live.drain(request.write_back)
                return None
            case protocol.Borrow():
                return await self._lend(request, client)
            case protocol.CatchUp():
                if self._attendance:
                    with trio.move_on_after(1):
                        await self._attendance.sharing.catch_up()
                return None
            case protocol.Save(with_processes=True):
                self._require_live()
                return await self._rewinding.save(request)
            case protocol.Forget():
                if not self._attendance:
                    await self._forgetting.forget_read_only(self._telling)
                return None
            case protocol.Save():
                return await self._require_live().savepoint(
                    request.name, request.message, request.caller, request.extras, request.expect
                )
            case protocol.RollBack():
                return await self._roll_back(request)
            case protocol.Unmount():
                return await self._unmount(request.force)
            case protocol.ListOpenFiles():
                return await self._programs.open_files(request.only_here) if self._live else []
            case protocol.ListUsers():
                return await self._programs.users(request.inodes, request.with_writers) if self._live else []
            case protocol.FindPrograms():
                return await self._programs.find(request) if self._live else []
            case _ if isinstance(request, protocol.SandboxRequest):
                return await self._answer_about_sandbox(request, client)
            case protocol.Relay():
                raise UsageError("Only a sandbox has commands run for it.", f"unset {INSIDE}")
            case protocol.ListHoldings():
                return gc_roots.of(self._state, self._past.requests)
            case _:
                self._require_live()
                assert self._oversight
                if isinstance(request, protocol.Reload):
                    self._schedule.reconsider()
                return await self._oversight.answer(request, client)

    async def _answer_about_sandbox(self, request: protocol.SandboxRequest, client: Client) -> object:
        self._require_live()
        assert self._oversight
        match request:
            case protocol.Launch():
                return await self._sandbox.launch(request.recipe, client)
            case protocol.Attend():
                return await self._sandbox.attend_again(request.ticket, client)
            case protocol.ListProcesses():
                return await self._sandbox.processes()
            case protocol.StopProcesses():
                may = self._oversight.guarding.policy.allows(request.caller, "take-back-others")
                return await self._sandbox.stop(request, only_own=not may)
            case protocol.Resume():
                return await self._rewinding.resume(request)

    async def _answer_inside(self, request: protocol.Request, client: Client) -> object:
        if isinstance(request, protocol.Hook):
            return await self._answer(request, client)
        box, identity = self._sandbox.box, await self._state.callers.inspect(client.pid, client.uid, b"pgfs")
        caller = identity.commanding(client.pid)
        if not (
            isinstance(request, protocol.Relay)
            and box
            and processes.job_tag(client.pid) in box.jobs
            and caller.is_agent
        ):
            raise RefusedError("A sandbox may not ask for that.", "run the command outside it")
        return await relay(request, client, Confinement(self._record.key, box.places, request.directory, caller))

    async def _lend(self, request: protocol.Borrow, client: Client) -> protocol.Returned:
        live, forgetting = self._require_live(), self._forgetting if request.purges else None
        async with self._programs.cleared(request.clear) as problems:
            before = self._state.queue.head
            holders = await live.lend(client, self._background, forgetting)
            await self._rewinding.follow_edit(before, self._state.queue.head, request.purges)
        await self._spread_news()
        return protocol.Returned(holders, problems)

    async def _roll_back(self, request: protocol.RollBack) -> Rollback:
        self._require_live()
        oversight = self._oversight
        assert oversight
        only_own = not oversight.guarding.policy.allows(request.caller, "take-back-others")
        order = rollback.RollbackRequest(
            request.ref, request.caller, only_own, oversight.running.has_effects, request.expect
        )
        report = await self._programs.roll_back(order, request.programs, self._background)
        await self._spread_news()
        if report.version and not request.ref:
            with contextlib.suppress(PgfsError):  # it is made, whether or not it can be counted
                return await self._errands.query(
                    lambda: summarised(self._errands.database, self._record.branch, report)
                )
        return report

    async def _spread_news(self) -> None:
        assert self._attendance
        await self._watchers.announced()
        await self._attendance.rouse_siblings()

    def _require_live(self) -> LiveBranch:
        if not self._live:
            raise PgfsError(f"{self._record.path} is read-only.", "run the command in a mount that writes the branch")
        return self._live

    async def _unmount(self, force: bool) -> Backlog:
        """Returns what could not be committed."""
        if force:
            await self._stop()
        else:
            if self._live:
                async with self._sandbox.taking_turn():
                    running = [process for process in await self._sandbox.processes() if process.pid]
                if running:
                    raise PgfsError(
                        f"{self._record.path} is in use by its sandbox, where {running[0].command[:80]} is running.",
                        "end its processes with pgfs stop --all, or cut them off with pgfs unmount --force",
                    )
                try:
                    await self._live.drain()
                except UnavailableError as error:
                    raise UnavailableError(
                        error.cause, "pgfs unmount --force keeps the queue for the next mount"
                    ) from None
            async with self._watchers.turn:
                await trio.to_thread.run_sync(mount_table.unmount, self._record.path)
            # Another mount namespace, or a bind mount, can keep the connection alive.
            with trio.move_on_after(1):
                await self._finished.wait()
            if not self._finished.is_set():
                await self._stop()
        await self._finished.wait()
        if self._record.writes and not self._attendance:
            raise UnavailableError(
                f"{self._record.path} is unmounted, but its last daemon's queue is not committed yet.",
                "it waits in the spool for the next mount, or the next command on the branch",
            )
        return self._state.queue.backlog()


@contextlib.contextmanager
def _unwritable_afterwards(path: Path) -> Iterator[None]:
    """Leaves the directory beneath the mount unwritable, so that nothing lands there unversioned after a crash."""
    beneath = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    mode = stat.S_IMODE(os.fstat(beneath).st_mode)

    def set_mode(wanted: int) -> None:
        with contextlib.suppress(PermissionError):  # another user's directory
            os.fchmod(beneath, wanted)

    try:
        set_mode(mode | stat.S_IWUSR)  # fusermount insists
        yield
        mode &= ~0o222
    finally:
        set_mode(mode)
        os.close(beneath)
