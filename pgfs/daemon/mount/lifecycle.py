"""The life of a mount's connection to the kernel: mounting or taking over, then an upgrade or unmounting.

docs/internals/architecture.md explains the order of a takeover.
"""

import contextlib
import logging
import os
import signal
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

import trio

from pgfs.daemon import apparmor, mount_table, registry
from pgfs.daemon.control.server import ControlSocket
from pgfs.daemon.launch import MountSettings
from pgfs.daemon.mount.connections import Connections
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.mount.follower import FollowerMount
from pgfs.daemon.mount.kind import MountKind
from pgfs.daemon.mount.past import PastMount
from pgfs.daemon.mount.requests import MountRequests
from pgfs.daemon.mount.writable import WritableMount
from pgfs.daemon.space import disk_watch
from pgfs.daemon.takeover import recovery
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.daemon.takeover.upgrade import Upgrades
from pgfs.errors import PgfsError, UnavailableError
from pgfs.fuse.notifier import Notifier
from pgfs.fuse.session import FuseSession
from pgfs.model.mounts import Backlog
from pgfs.model.operations import ROOT
from pgfs.store.log.batches import AFTER_MISSING_HISTORY
from pgfs.store.pg.migrations import migrate, require_reachable
from pgfs.vfs.gate import patiently

log = logging.getLogger(__package__)

GiveUp = Callable[[PgfsError], NoReturn]

_STOPPING_SECONDS, _UNMOUNTING_SECONDS = 5, 1
_PRUNING_SECONDS, _POLL_SECONDS = 0.1, 0.05


async def run(
    settings: MountSettings, holder: HolderClient, connections: Connections, ready: Callable[[], None], give_up: GiveUp
) -> None:
    """Returns when the mount is unmounted. Calls `ready` once it is usable, or `give_up` if it never will be."""
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as answering:  # outlasts the other tasks, so that `unmount` gets its answer
            async with trio.open_nursery() as background:
                try:
                    mount = Mount(settings, holder, connections, background, give_up)
                    await mount.connect()
                except PgfsError as error:
                    give_up(error)
                answering.start_soon(mount.answer_commands)
                await mount.serve(signals, ready)
                background.cancel_scope.cancel()
            await mount.stop_answering()
    mount.core.disconnect()


class Mount:
    """run() calls the public methods, once each and in order."""

    def __init__(
        self,
        settings: MountSettings,
        holder: HolderClient,
        connections: Connections,
        background: trio.Nursery,
        give_up: GiveUp,
    ) -> None:
        self._record, self._holder, self._background, self._give_up = settings.record, holder, background, give_up
        self.core = MountCore(settings, holder, connections, background, self._descriptor)
        self._state, self._kind = self.core.state, MountKind(self.core)
        self._pruner = Notifier(self._descriptor, holder.lifeline, self._state.nodes.node)
        self._upgrades, self._next_python = Upgrades(self._hand_over), ""
        self._requests = MountRequests(self.core, lambda: self._kind, self._upgrades, self._unmount)
        self._pruning, self._taking_over, self._finished = trio.CancelScope(), trio.CancelScope(), trio.Event()

    async def connect(self) -> None:
        """Mounts, or adopts the last daemon's connection."""
        if self.core.is_takeover:
            self._state.gate.close()
            self._state.queue.suspend()
            self._open_session()
        else:
            await self._mount()

    async def answer_commands(self) -> None:
        await self._control.serve(self._requests.answer)

    async def serve(self, signals: AsyncIterator[int], ready: Callable[[], None]) -> None:
        """Answers the kernel until the mount ends, and then commits what is queued."""
        core, background = self.core, self._background
        background.start_soon(self._stop_on, signals)
        background.start_soon(disk_watch.run)
        await background.start(self._state.loader.run_guesses)
        if last_notifier := core.facts.now.notifier:
            await background.start(recovery.end_notifier, last_notifier, core.notifier)
        if not core.is_takeover:
            self._start_tasks()
        background.start_soon(self._come_up, ready)
        await self._session.serve()
        if self._next_python:
            self._exit_for_upgrade()
        await self._finish()

    async def stop_answering(self) -> None:
        await self._control.close()
        self._requests.hang_up()
        self._finished.set()

    # Starting

    async def _mount(self) -> None:
        record = self._record
        with contextlib.ExitStack() as undo:
            await self._join(undo)
            await self._load_root()
            registry.directory_of(record.key)
            record.ending.unlink(missing_ok=True)
            with apparmor.explaining(record.path), _unwritable_afterwards(record.path):
                self._open_session()
            undo.pop_all()
        registry.write(record)
        if mounted := mount_table.at(record.path):
            self.core.facts.note(device=mounted.device_number)

    async def _join(self, undo: contextlib.ExitStack) -> None:
        if self._record.at is not None:
            self._kind = await PastMount.join(self.core, self._record.at)
        elif self._record.read_only:
            self._kind = await FollowerMount.join(self.core)
        else:
            self._kind = await WritableMount.join(self.core, undo)

    async def _load_root(self) -> None:
        """Commands stat the mount point, including those that must work while the database is away."""
        try:
            await self._state.gate.perform(self._state.tree.attributes, ROOT)
        except OSError as error:
            raise UnavailableError(f"Cannot mount, since {error.strerror}.", "pgfs doctor") from None

    def _open_session(self) -> None:
        core, record = self.core, self._record
        self._control = ControlSocket(record, self._holder)
        # A follower is not mounted `ro`, where the kernel would raise no events for watchers. It refuses writes itself.
        options = [*record.options, *["ro"] * (record.at is not None)]
        source, inherited = registry.source_prefix() + record.key, recovery.connection(self._holder, core.facts)
        self._session = FuseSession(
            core.filesystem, core.past.requests, core.event_replies, record.path, source, options, inherited
        )

    def _descriptor(self) -> int:
        return self._session.descriptor()

    def _start_tasks(self) -> None:
        core = self.core
        self._state.tree.expect(ROOT)
        for task in (core.past.tidy, self._prune, core.watchers.run, core.invalidation.run):
            self._background.start_soon(task)
        self._kind.start()

    async def _prune(self) -> None:
        """Makes the kernel forget unused inodes. It would keep them for ever, and each costs the daemon memory."""
        with self._pruning, contextlib.suppress(PgfsError, OSError):
            while await self._pruner.prune(await self._state.known.surplus()):
                await trio.sleep(_PRUNING_SECONDS)

    async def _come_up(self, ready: Callable[[], None]) -> None:
        """The part of starting that needs the kernel to be served meanwhile."""
        core, holder = self.core, self._holder
        await self._session.connected.wait()
        if not core.is_takeover:
            await core.invalidation.probe()
            core.facts.save(drops_absences=self._state.stale.drops_absences)
        holder.keep(recovery.CONNECTION, self._descriptor())
        self._state.recovery.save()
        holder.note_serving()
        self._background.start_soon(holder.watch, lambda: self._background.start_soon(self._stop))
        if core.is_takeover:
            with self._taking_over:
                await self._take_over()
        else:
            core.is_up.set()
            log.info("mounted %s at %s", self._record.branch, self._record.path)
        ready()
        self._background.start_soon(self._upgrades.watch)

    async def _take_over(self) -> None:
        core, state = self.core, self._state
        try:
            await recovery.release_spools(self._holder, self._record.branch, core.facts, state.queue.head)
            await core.despite_outages(lambda: core.bridge.run(migrate(core.database)))
            await self._join(contextlib.ExitStack())  # a failure ends the process, and its membership expires
        except PgfsError as error:
            self._give_up(error)
        self._start_tasks()
        await self._kind.catch_up_after_takeover()
        for inode in {handle.inode for handle in state.handles.values() if handle.written}:
            # Programs do not wait for a close. If it had to load these attributes, their later calls would overtake it.
            with contextlib.suppress(OSError, PgfsError):
                await state.gate.wait(partial(patiently, state.tree.attributes, inode))
        state.gate.open()
        core.is_up.set()
        log.info("took over %s", self._record.path)
        await state.gate.idle()  # one of the requests that waited may be what killed the last daemon
        self._holder.note_steady()
        await core.invalidation.told()

    # Upgrading

    async def _hand_over(self, python: str, migrations: int | None) -> NoReturn:
        """Stops serving once no command is changing the tree. The requests that were read are answered first."""
        core, queue = self.core, self._state.queue
        if queue.is_halted or self._kind.is_branch_deleted:
            raise UnavailableError(
                f"The mount goes on with the old pgfs, since the new one cannot serve it. {queue.problem}",
                AFTER_MISSING_HISTORY,
            )
        if migrations:
            await core.bridge.run(require_reachable(core.database, migrations))
        async with self._kind.between_changes():
            self._next_python = python
            self._session.stop()
            while not self._finished.is_set():  # the process exits first, unless it was being unmounted already
                # Such a command may be waiting for this very upgrade. The next daemon answers its request.
                if core.past.commands.waiting and not self._state.gate.waiting:
                    self._exit_for_upgrade()
                await trio.sleep(_POLL_SECONDS)
        raise PgfsError(f"{self._record.path} has been unmounted.", "pgfs status")

    def _exit_for_upgrade(self) -> NoReturn:
        log.info("leaving the mount to the pgfs of %s", self._next_python)
        self._state.recovery.save()
        self._holder.hand_over(self._next_python)
        os._exit(0)

    # Ending

    async def _unmount(self, force: bool) -> Backlog:
        """Returns what could not be committed."""
        if force:
            await self._stop()
        else:
            async with self._kind.unmounting(), self.core.watchers.turn:
                await trio.to_thread.run_sync(mount_table.unmount, self._record.path)
            # Another mount namespace, or a bind mount, can keep the connection alive.
            with trio.move_on_after(_UNMOUNTING_SECONDS):
                await self._finished.wait()
            if not self._finished.is_set():
                await self._stop()
        await self._finished.wait()
        if self._record.writes and not self._kind.member:
            raise UnavailableError(
                f"{self._record.path} is unmounted, but its last daemon's queue is not committed yet.",
                "it waits in the spool for the next mount, or the next command on the branch",
            )
        return self._state.queue.backlog()

    async def _stop_on(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            log.info("unmounting on %s", signal.Signals(number).name)
            await self._stop()

    async def _stop(self) -> None:
        """Stops serving, which cuts off the programs that still use the mount."""
        self._state.gate.hurry(_STOPPING_SECONDS)
        with trio.move_on_after(_STOPPING_SECONDS):
            await self.core.is_up.wait()
        with trio.move_on_after(_STOPPING_SECONDS):
            await self._kind.end_sandbox()
        if not self._session.is_closed:
            with trio.move_on_after(self.core.limits.stall_seconds), contextlib.suppress(PgfsError):
                await self._kind.write_back()
        self.core.past.commands.end()
        self._session.stop()

    async def _finish(self) -> None:
        core, path = self.core, self._record.path
        self._holder.dismiss()
        self._taking_over.cancel()
        self._pruning.cancel()
        core.invalidation.stop()
        core.watchers.stop()
        await core.notifier.close()
        await self._pruner.close()
        await core.past.close()
        self._session.close()
        if (mounted := mount_table.at(path)) and mounted.device_number == core.facts.now.device:
            try:
                mount_table.unmount(path, lazily=True)
            except PgfsError as error:
                log.error("%s", error.cause)
        if core.cache:
            await trio.to_thread.run_sync(core.cache.close)
        await self._kind.leave()
        log.info("unmounted %s", path)


@contextlib.contextmanager
def _unwritable_afterwards(path: Path) -> Iterator[None]:
    """Leaves the directory beneath the mount unwritable, so that nothing lands there unversioned after a crash."""
    beneath = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    mode = stat.S_IMODE(os.fstat(beneath).st_mode)

    def set_mode(wanted: int) -> None:
        with contextlib.suppress(PermissionError):  # another user's directory
            os.fchmod(beneath, wanted)

    try:
        set_mode(mode | stat.S_IWUSR)  # fusermount refuses an unwritable directory
        yield
        mode &= ~0o222
    finally:
        set_mode(mode)
        os.close(beneath)
