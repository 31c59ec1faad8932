"""Serves a branch's development databases: keeps their proxy listening, and tells the mount whose client is whose."""

import contextlib
import errno
import logging
import os
import socket
import zlib
from collections.abc import Callable, Iterator

import trio

from pgfs.daemon import subprocesses
from pgfs.daemon.control import protocol
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.services.endpoints import EXACT_PORT, PORT, Endpoints
from pgfs.daemon.services.host_services import HostServices
from pgfs.errors import PgfsError
from pgfs.history import branches
from pgfs.model.services import ServiceSpec
from pgfs.store.locks import try_lock

log = logging.getLogger(__name__)

_PROXY, _TCP_PROXY = "db-proxy", "db-proxy-tcp"
_PORTS = range(20_000, 32_768)  # below those that Linux gives to outgoing connections


class DatabaseService:
    def __init__(self, core: MountCore, services: HostServices) -> None:
        self._core, self._services = core, services
        self._endpoints, self._turn = Endpoints(core.record.branch), trio.Lock()
        self._kept = core.record.directory / "services" / "kept"
        self.open_steps: Callable[[], list[int]] = list
        if not core.is_takeover:
            self._kept.unlink(missing_ok=True)

    @property
    def keeps_mount(self) -> bool:
        """Whether someone was given a URL to use after their command, so that a private mount must stay."""
        return self._kept.exists()

    async def resume(self) -> None:
        """Listens again wherever this branch has listened before."""
        if self._endpoints.directory.exists():
            try:
                await self.listen(protocol.OpenDatabases(tcp=self._endpoints.tcp_port() is not None))
            except PgfsError as error:
                log.warning("%s", error.cause)

    async def answer(self, request: protocol.DatabaseRequest) -> object:
        match request:
            case protocol.OpenDatabases():
                await self.listen(request)
            case protocol.StartService():
                return await self._services.start(request.spec)
            case protocol.ListServices():
                return list(self._services.running)
            case protocol.AdoptBackend():
                state, steps = self._core.state, self.open_steps()
                state.reads.note(
                    await state.database_files.adopt(request.backend, request.client, request.database, steps)
                )
            case protocol.Descends():
                core, view = self._core, self._core.state.loader.view
                workspace = core.record.branch.workspace_id
                return await core.queries.query(
                    lambda: branches.has_part(core.database, workspace, request.branch, view)
                )
        return None

    async def stop_servers(self) -> None:
        """The next connection starts them again, if the mount lasts."""
        async with self._services.changing():
            await self._services.stop(lambda spec: spec.is_database)
            self._kept.unlink(missing_ok=True)

    async def listen(self, request: protocol.OpenDatabases) -> None:
        async with self._turn:
            try:
                self._endpoints.create()
                await self._start(_PROXY, self._unix_sockets())
                if request.tcp:
                    await self._start(_TCP_PROXY, self._tcp_socket())
                if request.keeps_mount:
                    self._kept.parent.mkdir(mode=0o700, exist_ok=True)
                    self._kept.touch()
            except OSError as error:
                raise PgfsError(f"Cannot listen for the database's clients: {error}.", "pgfs doctor") from None

    async def _start(self, name: str, listeners: Iterator[socket.socket]) -> None:
        """The sockets are bound here, so that a client can connect before the proxy has started."""
        if (lock := try_lock(self._endpoints.directory / f"{name}.lock")) is None:
            return  # it runs already, perhaps for another mount of the branch
        with contextlib.ExitStack() as held:
            held.callback(os.close, lock)
            descriptors = [held.enter_context(listener).fileno() for listener in listeners]
            command = subprocesses.command("pgfs.jobs.database_proxy", self._core.record.key, *map(str, descriptors))
            spec = ServiceSpec(name, list(map(os.fsencode, command)), subprocesses.environment())
            await self._services.start(spec, [lock, *descriptors])

    def _unix_sockets(self) -> Iterator[socket.socket]:
        for path in map(self._endpoints.socket, (PORT, EXACT_PORT)):
            path.unlink(missing_ok=True)
            yield socket.create_server(str(path), family=socket.AF_UNIX)

    def _tcp_socket(self) -> Iterator[socket.socket]:
        kept, first = self._endpoints.tcp_port(), zlib.crc32(bytes(self._endpoints.directory))
        taken = {file.read_text().strip() for file in self._endpoints.directory.parent.glob("*/tcp.port")}
        free = (port for n in range(100) if str(port := _PORTS[(first + n) % len(_PORTS)]) not in taken)
        for port in [kept] if kept else free:
            try:
                listener = socket.create_server(("127.0.0.1", port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                self._endpoints.keep_tcp_port(port)
                yield listener
                return
        raise PgfsError(
            f"Another program listens on port {kept or 'after port'}, which the database's URL names.",
            f"end that program, or remove {self._endpoints.directory / 'tcp.port'} to get a new URL",
        )
