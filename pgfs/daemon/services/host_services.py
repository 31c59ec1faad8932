"""Starts a mount's services, and stops them while their data changes. They go on running through a takeover."""

import contextlib
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from pathlib import Path

import msgspec
import trio

from pgfs import processes
from pgfs.daemon.live import procfs
from pgfs.daemon.mount.core import MountCore
from pgfs.errors import PgfsError
from pgfs.model.operations import ROOT
from pgfs.model.services import ServiceSpec
from pgfs.processes import Birth
from pgfs.store import local_files
from pgfs.util import atomic_files
from pgfs.util.decoding import UNREADABLE
from pgfs.vfs.gate import patiently

log = logging.getLogger(__name__)

_GRACE_SECONDS, _KILL_SECONDS = 10, 5


class Service(msgspec.Struct, frozen=True):
    spec: ServiceSpec
    birth: Birth
    boot: str
    directories: list[int]
    """The inodes of its data."""


class HostServices:
    """Each running service has a file, so that a later mount can end the services of one that was cut off."""

    def __init__(self, core: MountCore) -> None:
        self._core, self._state = core, core.state
        self._directory = core.record.directory / "services"
        self._turn = trio.Lock()
        self.running: dict[str, Service] = {}
        for file in self._directory.glob("*.json"):
            with contextlib.suppress(*UNREADABLE):
                service = msgspec.json.decode(file.read_bytes(), type=Service)
                if service.boot == _boot() and core.is_takeover:
                    self._note(service)
                    continue
                if service.boot == _boot():
                    _signal(_family(service.birth), signal.SIGKILL)
            file.unlink()
        core.filesystem.before_swap = self._fence

    def start_watching(self) -> None:
        for service in self.running.values():
            self._core.background.start_soon(self._watch, service, None)

    def log_of(self, name: str) -> Path:
        return self._directory / f"{name}.log"

    async def start(self, spec: ServiceSpec, descriptors: Sequence[int] = ()) -> Birth:
        """Starts the service unless it runs. It waits while the tree is being changed."""
        async with self._turn:
            if (service := self.running.get(spec.name)) and processes.is_alive(service.birth):
                return service.birth
            directories = [await self._state.gate.wait(lambda p=p: patiently(self._find, p)) for p in spec.data]  # type: ignore[misc]
            try:
                self._directory.mkdir(mode=0o700, exist_ok=True)
                local_files.rotate_log(self.log_of(spec.name))
                with self.log_of(spec.name).open("ab") as output:
                    # Not in a thread: the mount must know whose process this is before it serves its first request.
                    process = subprocess.Popen(
                        spec.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/",
                        env=spec.environment, pass_fds=descriptors, start_new_session=True,
                    )  # fmt: skip
                birth = processes.birth_of(process.pid)
                assert birth
                self._note(service := Service(spec, birth, _boot(), directories))
                self._core.background.start_soon(self._watch, service, process)
                with atomic_files.replacing(self._file_of(service), sync=False) as file:
                    file.write(msgspec.json.encode(service))
            except OSError as error:
                raise PgfsError(f"Cannot start {spec.name}: {error}.", "pgfs doctor") from None
            return birth

    def overlapping(self, changed: Iterable[bytes]) -> set[str]:
        """The services whose data lies above or below one of the paths."""
        tops = [path + b"/" for path in changed]
        return {
            name
            for name, service in self.running.items()
            for data in service.spec.data
            if any(top.startswith(data + b"/") or (data + b"/").startswith(top) for top in tops)
        }

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """No service starts during the block. Call stop() only inside it."""
        async with self._turn:
            yield

    async def stop(self, is_wanted: Callable[[ServiceSpec], object]) -> None:
        """Asks each to end, and kills it after a grace period."""
        chosen = [service for service in self.running.values() if is_wanted(service.spec)]
        families = [birth for service in chosen for birth in _family(service.birth)]
        for service in chosen:
            _signal([service.birth], service.spec.stop_signal)
        if not await _ended(families, _GRACE_SECONDS):
            _signal(families, signal.SIGKILL)
            await _ended(families, _KILL_SECONDS)
        for service in chosen:
            self._forget(service)

    def kill_all(self) -> None:
        for service in list(self.running.values()):
            _signal(_family(service.birth), signal.SIGKILL)
            self._forget(service)

    def _fence(self, changed: Collection[int]) -> None:
        """Kills a service whose data is swapped under it, as by another mount's rollback, before it can write more."""
        known, handles = self._state.known, self._state.handles
        for service in list(self.running.values()):
            tops = set(service.directories)
            if tops and any(known.is_known_within(inode, tops) for inode in changed):
                log.warning("killed %s, since its data has changed", service.spec.name)
                _signal(_family(service.birth), signal.SIGKILL)
                self._forget(service)
                for handle in handles.values():
                    if handle.can_write and known.is_known_within(handle.inode, tops):
                        handle.is_cut_off = True
                        handles.touch(handle.number)

    def _find(self, path: bytes) -> int:
        inode: int | None = ROOT
        for name in filter(None, path.split(b"/")):
            if (inode := self._state.tree.listing(inode or 0).get(name)) is None:
                raise PgfsError(f"The tree has no directory {os.fsdecode(path)}.", "create it first")
        return inode or ROOT

    async def _watch(self, service: Service, process: "subprocess.Popen[bytes] | None") -> None:
        with contextlib.suppress(ProcessLookupError):
            handle = os.pidfd_open(service.birth[1])
            try:
                if processes.is_alive(service.birth):
                    await trio.lowlevel.wait_readable(handle)
            finally:
                os.close(handle)
        if process:
            process.poll()
        self._forget(service)

    def _note(self, service: Service) -> None:
        self.running[service.spec.name] = service
        if service.spec.is_database:
            self._core.attribution.database_servers |= {service.birth}

    def _forget(self, service: Service) -> None:
        self._core.attribution.database_servers -= {service.birth}
        if self.running.get(service.spec.name) is service:
            del self.running[service.spec.name]
            self._file_of(service).unlink(missing_ok=True)

    def _file_of(self, service: Service) -> Path:
        return self._directory / f"{service.spec.name}.json"


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _family(birth: Birth) -> list[Birth]:
    """The process and its descendants. PostgreSQL's workers each start a session, so no group holds them all."""
    found = [birth] if processes.is_alive(birth) else []
    others = list(filter(None, map(processes.find, processes.pids()))) if found else []
    for _, pid in found:  # it grows as it is read
        found += [process.birth for process in others if process.parent == pid]
    return found


def _signal(births: Iterable[Birth], number: int) -> None:
    for ticks, pid in births:
        procfs.send_signal(pid, ticks, number)


async def _ended(births: list[Birth], seconds: float) -> bool:
    with trio.move_on_after(seconds):
        while any(map(procfs.has_threads, births)):
            await trio.sleep(0.003)
        return True
    return False
