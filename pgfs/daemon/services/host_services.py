"""Starts and tracks the services that run outside the sandbox. They go on running through a takeover."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import msgspec
import trio

from pgfs import processes, sandbox
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.sandbox import jobs, process_table
from pgfs.daemon.sandbox.jobs import OutputCopier
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.databases import SERVER_ACTOR
from pgfs.model.sandboxes import Process
from pgfs.model.services import ServiceSpec, start_failure
from pgfs.processes import Birth
from pgfs.store import local_files
from pgfs.vfs.recovery_log import RecoveryTable


class HostService(msgspec.Struct, frozen=True):
    spec: ServiceSpec
    birth: Birth
    """That of its supervisor, whose descendants are the service's processes."""

    @property
    def is_running(self) -> bool:
        return processes.is_alive(self.birth)


class HostServices:
    """A user's service stays known after it has ended."""

    def __init__(self, core: MountCore, outputs: OutputCopier) -> None:
        self._core, self._outputs = core, outputs
        self._directory = core.record.directory / "services"
        self.known: dict[str, HostService] = {}
        self._saved: RecoveryTable[list[HostService]] = core.state.recovery.table("services", list[HostService])
        for service in self._saved.get(0) or ():
            self._note(service)

    def start_watching(self) -> None:
        for service in self.known.values():
            self._core.background.start_soon(self._watch, service, None)

    def is_running(self, name: str) -> bool:
        return name in self.known and self.known[name].is_running

    async def start(self, spec: ServiceSpec, descriptors: Sequence[int] = ()) -> HostService:
        """Starts the service unless it runs, and returns once its program has been found.

        It does not wait for one that is given `descriptors` to listen on, since clients can connect already.
        """
        if self.is_running(spec.name):
            return self.known[spec.name]
        ours, theirs = socket.socketpair()
        with trio.socket.from_stdlib_socket(ours) as failures:
            try:
                with theirs:
                    ours.send(b".")
                    service = self._spawn(spec, theirs.fileno(), descriptors)
            except OSError as error:
                raise PgfsError(f"Cannot start {spec.name}: {error}.", "pgfs doctor") from None
            with contextlib.suppress(ConnectionError):  # it was killed meanwhile
                if not descriptors and (failure := await failures.recv(100)):
                    await self.ended(service)
                    program, directory = map(os.fsdecode, (spec.command[0], spec.directory))
                    raise start_failure(failure.decode(), program, directory, self._core.record.branch)
        return service

    async def ended(self, service: HostService) -> None:
        with contextlib.suppress(ProcessLookupError):
            handle = os.pidfd_open(service.birth[1])
            try:
                if service.is_running:
                    await trio.lowlevel.wait_readable(handle)
            finally:
                os.close(handle)

    def kill(self, service: HostService) -> list[Birth]:
        """Returns the processes that it has killed."""
        doomed = processes.descendants(service.birth)
        for birth in doomed:
            processes.send_signal(birth, signal.SIGKILL)
        processes.send_signal(service.birth, signal.SIGTERM)  # it kills any that were born meanwhile
        return doomed

    def forget(self, name: str) -> None:
        if self.known.pop(name, None):
            self._save()

    async def describe(self, service: HostService) -> list[Process]:
        """One entry for each process of a user's service, and one for a whole database server."""
        spec, members = service.spec, processes.descendants(service.birth)
        log = self._log_of(spec)
        if not (recipe := spec.recipe):
            command = f"database {spec.name.partition('.')[2]}"
            return [
                Process(
                    pid, pid, command, process_table.started_at(ticks), SERVER_ACTOR, None,
                    log=paths.storable(str(log)), sandboxed=False, data=tuple(map(paths.spelled, spec.data)),
                )
                for ticks, pid in members[: spec.is_database]
            ]  # fmt: skip
        rows: list[tuple[int, int, datetime] | None] = [
            (pid, pid, process_table.started_at(ticks)) for ticks, pid in members
        ]
        return await trio.to_thread.run_sync(lambda: [jobs.describe(recipe, log, row) for row in rows or [None]])

    def _spawn(self, spec: ServiceSpec, failures: int, descriptors: Sequence[int]) -> HostService:
        """Not in a thread: the mount must know whose process this is before it serves its first request."""
        lifeline, source, recipe = self._core.holder.lifeline, os.fsencode(self._core.record.path), spec.recipe
        places = [place for place in (recipe.places if recipe else ()) if place.path != source]
        binds = [path for place in places for path in (source + place.part, place.path)]
        command: list[str | bytes] = [*sandbox.command("supervisor"), str(lifeline), str(int(not recipe))]
        command += [str(failures), spec.directory, str(len(places)), *binds, *spec.command]
        self._directory.mkdir(mode=0o700, exist_ok=True)
        with open(self._open_log(spec), "wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", env=spec.environment,
                pass_fds=[lifeline, failures, *descriptors], start_new_session=True,
                umask=recipe.umask if recipe else -1,
            )  # fmt: skip
        birth = processes.birth_of(process.pid)
        assert birth
        self._note(service := HostService(spec, birth))
        self._core.background.start_soon(self._watch, service, process)
        self._save()
        return service

    def _save(self) -> None:
        self._saved.put(0, list(self.known.values()))
        self._core.state.recovery.save()

    def _log_of(self, spec: ServiceSpec) -> Path:
        return self._outputs.log_of(spec.recipe) if spec.recipe else self._directory / f"{spec.name}.log"

    def _open_log(self, spec: ServiceSpec) -> int:
        if not spec.recipe:
            local_files.rotate_log(self._log_of(spec))
            return os.open(self._log_of(spec), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        reading, writing = os.pipe()
        self._outputs.add(reading, self._log_of(spec))
        return writing

    def _note(self, service: HostService) -> None:
        self.known[service.spec.name], attribution = service, self._core.attribution
        if service.spec.is_database:
            attribution.database_servers |= {service.birth}
        if service.spec.recipe:
            attribution.runs[service.birth] = service.spec.recipe.caller

    async def _watch(self, service: HostService, process: "subprocess.Popen[bytes] | None") -> None:
        await self.ended(service)
        if process:
            process.poll()
        self._core.attribution.database_servers -= {service.birth}
        self._core.attribution.runs.pop(service.birth, None)
        if not service.spec.recipe and self.known.get(service.spec.name) is service:
            self.forget(service.spec.name)
