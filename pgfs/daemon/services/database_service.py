"""Serves a branch's development databases: keeps their proxies listening, and tells the mount whose client is whose."""

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Iterator

import trio

from pgfs.daemon import registry, subprocesses
from pgfs.daemon.control import protocol
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.sandbox import mount_plan
from pgfs.daemon.services.endpoints import EXACT_PORT, PORT, PROXY, SANDBOX_PROXY, TCP, TCP_PROXY, Endpoints
from pgfs.daemon.services.manager import Services
from pgfs.errors import PgfsError
from pgfs.history import branches
from pgfs.model import names
from pgfs.model.services import ServiceSpec
from pgfs.store.locks import try_lock

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1


class DatabaseService:
    def __init__(self, core: MountCore, services: Services) -> None:
        self._core, self._services, self._host = core, services, services.host
        self._endpoints, self._turn = Endpoints(core.record.branch), trio.Lock()
        self._wanted: set[str] = set()
        self._descriptors: dict[str, list[int]] = {}
        """Each proxy's lock and sockets. They stay open here, so that clients wait while a proxy starts."""
        self._is_closed = False
        self._kept = core.record.directory / "services" / "kept"
        self.open_steps: Callable[[], list[int]] = list
        if not core.is_takeover:
            self._kept.unlink(missing_ok=True)

    @property
    def keeps_mount(self) -> bool:
        """Whether someone was given a URL to use after their command, so that a private mount must stay."""
        return self._kept.exists()

    def release_mount(self) -> None:
        self._kept.unlink(missing_ok=True)

    async def resume(self) -> None:
        """Listens again wherever this branch has listened before."""
        if self._endpoints.lock(PROXY).exists():
            tcp, sandbox = self._endpoints.kept_port(TCP) is not None, SANDBOX_PROXY in self._host.known
            try:
                await self.listen(protocol.OpenDatabases(tcp, sandbox=sandbox))
            except PgfsError as error:
                log.warning("%s", error.cause)

    def close(self) -> None:
        self._is_closed = True
        while self._descriptors:
            for descriptor in self._descriptors.popitem()[1]:
                os.close(descriptor)

    async def answer(self, request: protocol.DatabaseRequest) -> object:
        match request:
            case protocol.OpenDatabases():
                await self.listen(request)
            case protocol.StartService():
                return await self._services.start_server(request.spec)
            case protocol.ListServices():
                return list(filter(self._host.is_running, self._host.known))
            case protocol.AdoptBackend():
                state, steps = self._core.state, self.open_steps()
                state.reads.note(
                    await state.database_files.adopt(request.backend, request.client, request.database, steps)
                )
            case protocol.OwnsProcess():
                caller = await self._core.state.database_files.client(request.pid)
                return caller.step in self.open_steps() or bool(self._services.of_process(request.pid))
            case protocol.Descends():
                core, view = self._core, self._core.state.loader.view
                workspace = core.record.branch.workspace_id
                return await core.queries.query(
                    lambda: branches.has_part(core.database, workspace, request.branch, view)
                )
        return None

    async def listen(self, request: protocol.OpenDatabases) -> None:
        for name in [PROXY, *[SANDBOX_PROXY] * request.sandbox, *[TCP_PROXY] * request.tcp]:
            try:
                await self._start(name)
            finally:
                if name not in self._wanted:
                    self._wanted.add(name)
                    self._core.background.start_soon(self._keep_listening, name)
        if request.keeps_mount:
            self._kept.parent.mkdir(mode=0o700, exist_ok=True)
            self._kept.touch()

    async def _keep_listening(self, name: str) -> None:
        """Replaces a proxy that was killed, or that another mount of the branch has taken along."""
        pause = _FIRST_PAUSE
        while not self._is_closed:
            if proxy := self._host.known.get(name):
                await self._host.ended(proxy)
            await trio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            with contextlib.suppress(PgfsError):  # `db url` reports it
                await self._start(name)

    async def _start(self, name: str) -> None:
        async with self._turn:
            if self._is_closed or self._host.is_running(name):
                return
            try:
                if not (descriptors := self._descriptors.get(name) or self._bind(name)):
                    return
            except OSError as error:
                raise PgfsError(f"Cannot listen for the database's clients: {error}.", "pgfs doctor") from None
            self._descriptors[name] = descriptors
            arguments = self._core.record.key, name, *map(str, descriptors[1:])
            command = subprocesses.command("pgfs.jobs.database_proxy", *arguments)
            spec = ServiceSpec(name, list(map(os.fsencode, command)), subprocesses.environment())
            await self._host.start(spec, descriptors)

    def _bind(self, name: str) -> list[int] | None:
        """None if another mount of the branch listens there."""
        self._endpoints.create()
        record = self._core.record
        path = record.directory / f"{name}.lock" if name == SANDBOX_PROXY else self._endpoints.lock(name)
        if (lock := try_lock(path)) is None:
            return None
        with contextlib.ExitStack() as held:
            held.callback(os.close, lock)
            os.pwrite(lock, record.key.encode(), 0)
            sockets = {PROXY: self._unix_sockets, TCP_PROXY: self._tcp_socket, SANDBOX_PROXY: self._sandbox_socket}
            listeners = [held.enter_context(listener) for listener in sockets[name]()]
            return [os.dup(lock), *(listener.detach() for listener in listeners)]

    def _unix_sockets(self) -> Iterator[socket.socket]:
        for path in map(self._endpoints.socket, (PORT, EXACT_PORT)):
            path.unlink(missing_ok=True)
            yield socket.create_server(str(path), family=socket.AF_UNIX)

    def _sandbox_socket(self) -> Iterator[socket.socket]:
        """The sandbox sees it at the place of the usual socket, and also at that of the main branch's."""
        branch, inside = self._core.record.branch, mount_plan.inside_directory(self._core.record) / "db"
        (own := inside / self._endpoints.directory.name).mkdir(parents=True, exist_ok=True)
        for other in (each.branch for each in registry.records()):
            if (other.workspace_key, other.name) == (branch.workspace_key, names.MAIN):
                with contextlib.suppress(FileExistsError):
                    (inside / Endpoints(other).directory.name).symlink_to(own.name)
        (path := own / self._endpoints.socket().name).unlink(missing_ok=True)
        directory = os.open(own, os.O_PATH)  # its own path may be too long for a socket's address
        try:
            yield socket.create_server(f"/proc/self/fd/{directory}/{path.name}", family=socket.AF_UNIX)
        finally:
            os.close(directory)

    def _tcp_socket(self) -> Iterator[socket.socket]:
        try:
            yield socket.create_server(("127.0.0.1", port := self._endpoints.port(TCP)))
        except OSError as error:
            raise PgfsError(
                f"Cannot listen on port {port}, which the database's URL names: {os.strerror(error.errno or 0)}.",
                f"end the program that has it, or remove {self._endpoints.port_file(TCP)} to get a new URL",
            ) from None
