"""Stands between the clients of a mount's development databases and their servers.

It starts a server when a client connects, and holds new clients back during a rollback. It sends a client that works in
a fork to the fork's database, and tells the mount which client each backend works for. After that it only copies bytes.
The arguments are the mount's key, the proxy's name, and the descriptors to accept on.
"""

import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon, NotRunning
from pgfs.daemon.registry import Record
from pgfs.daemon.services import clients, postgres
from pgfs.daemon.services.endpoints import EXACT_PORT, PORT, PROXY, SANDBOX_PROXY, TCP_PROXY
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.model.databases import DATA, directory_of

_CANCEL, _SSL, _GSS = (struct.pack("!hh", 1234, minor) for minor in (5678, 5679, 5680))
_LONGEST_STARTUP, _STARTUP_SECONDS = 10_000, 60
_QUIET_SECONDS, _BUSY_SECONDS = 1, 300
_ATTEMPTS = 5
_GOING_AWAY = (b"\0C57P01\0", b"\0C57P03\0")  # it is shutting down, or starting up


class Proxy:
    def __init__(self, record: Record, name: str) -> None:
        self._record, self._name = record, name
        self._hosts: dict[bytes, Path] = {}
        """The server of each backend, by the pid in a request to cancel."""
        self._data: dict[Path, Path] = {}
        """Each server's data directory."""
        self._used: set[Path] = set()
        """The servers that have answered since the last look."""
        self._has_traffic = threading.Event()

    def accept(self, listener: socket.socket) -> None:
        is_exact = self._name == SANDBOX_PROXY or str(listener.getsockname()).endswith(f".{EXACT_PORT}")
        while True:
            try:
                _in_thread(self._serve, listener.accept()[0], is_exact)
            except OSError:  # no descriptor is left
                time.sleep(0.1)

    def checkpoint_when_quiet(self) -> None:
        """A fork or a rollback must replay all that was written since the last checkpoint, so keep that short."""
        waiting: dict[Path, float] = {}  # with the time at which each is due, even if it stays busy
        while waiting or self._has_traffic.wait():
            self._has_traffic.clear()
            time.sleep(_QUIET_SECONDS)
            used, self._used = self._used, set()
            for host in [host for host, due in waiting.items() if host not in used or due < time.monotonic()]:
                del waiting[host]
                with suppress(OSError, PgfsError):
                    # Once the server has stopped, an open file could make an unmount fail.
                    if (host / f".s.PGSQL.{PORT}").exists() and postgres.has_long_log(self._data[host]):
                        postgres.execute(host, "checkpoint")
            waiting = dict.fromkeys(used, time.monotonic() + _BUSY_SECONDS) | waiting

    def _serve(self, client: socket.socket, is_exact: bool) -> None:
        with client, suppress(OSError):
            try:
                client.settimeout(_STARTUP_SECONDS)
                while (startup := _startup_message(client))[4:8] in (_SSL, _GSS):
                    client.sendall(b"N")
                client.settimeout(None)
                pid = clients.pid_of(client)
                if startup[4:8] != _CANCEL:
                    self._relay(client, pid, startup, is_exact)
                elif host := self._hosts.get(startup[8:12]):
                    with postgres.connect(host) as server:
                        server.sendall(startup)
                        server.recv(1)
            except PgfsError as error:
                client.sendall(_report(b"E", "FATAL", "08004", error.cause, error.hint))
            except OSError as error:
                client.sendall(_report(b"E", "FATAL", "08004", f"Cannot reach the database: {error}.", "pgfs doctor"))

    def _relay(self, client: socket.socket, pid: int, startup: bytes, is_exact: bool) -> None:
        fork = None if is_exact else clients.fork_of(pid, self._record)
        if not (daemon := fork or Daemon.reach(self._record)):
            raise NotRunning(self._record)
        is_confined = self._name == SANDBOX_PROXY or (self._name == TCP_PROXY and clients.is_sandboxed(pid))
        if is_confined and self._name == TCP_PROXY and not clients.sees(pid, daemon.record):
            raise RefusedError("A sandbox or a container can reach only its own branch's database.", "use DATABASE_URL")
        if fork or self._name != PROXY:
            daemon.ask(protocol.OpenDatabases(), type(None))
            daemon = postgres.serving(daemon)
        host, server, greeting = _open(daemon, startup, is_confined)
        self._data[host] = daemon.record.path / directory_of(host.name)[1:] / DATA
        with server:
            backend = next((message[5:9] for message in greeting if message.startswith(b"K")), b"")
            if backend:
                daemon.ask(protocol.AdoptBackend(int.from_bytes(backend), pid, host.name), type(None))
            if backend and fork:
                text = f"This is the database of {fork.record.branch}, since this process works in that fork."
                greeting.insert(
                    -1, _report(b"N", "NOTICE", "00000", text, f"outside it you reach {self._record.branch}")
                )
            self._hosts[backend] = host
            try:
                client.sendall(b"".join(greeting))
                if client.family != socket.AF_UNIX:
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sender = _in_thread(self._copy, client, server, host)
                self._copy(server, client, host)
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
                sender.join()
            finally:
                self._hosts.pop(backend, None)

    def _copy(self, source: socket.socket, sink: socket.socket, host: Path) -> None:
        buffer = memoryview(bytearray(1 << 16))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                sink.sendall(buffer[:size])
                if host not in self._used:
                    self._used.add(host)
                    self._has_traffic.set()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def _open(daemon: Daemon, startup: bytes, is_confined: bool) -> tuple[Path, socket.socket, list[bytes]]:
    """Connects to the server that the client means. Returns also the server's messages, up to its first question."""
    words = startup[8:].decode(errors="replace").split("\0")
    options = dict(zip(words[::2], words[1::2], strict=False))
    for attempts_left in reversed(range(_ATTEMPTS)):  # a rollback may stop the server at any moment
        defined = postgres.defined_in(daemon.record.path)
        named = [name for name in (options.get("user"), options.get("database")) if name in defined]
        if not (name := next(iter(named or [*defined] * (len(defined) == 1)), None)):
            raise PgfsError(f"{daemon.record.branch} has no database {options.get('user')!r}.", "pgfs db list")
        if is_confined and options.get("user") != name:
            raise RefusedError(f"A sandbox may log in only as {name}.", "use DATABASE_URL")
        host, server, greeting = postgres.start(daemon, name, defined[name]), None, list[bytes]()
        with suppress(OSError):
            server = postgres.connect(host)
            if is_confined:  # after connecting, so that no rollback can bring back the rights before the login
                postgres.confine(host, name)
            server.sendall(startup)
            while not greeting or not _ends_greeting(greeting[-1]):
                header = _receive(server, 5)
                greeting.append(header + _receive(server, int.from_bytes(header[1:]) - 4))
            if not (attempts_left and any(code in greeting[-1] for code in _GOING_AWAY)):
                return host, server, greeting
        if server:
            server.close()
    raise PgfsError("The database's server keeps ending.", f"read the logs in {daemon.record.directory / 'services'}")


def _ends_greeting(message: bytes) -> bool:
    asks_password = message.startswith(b"R") and message[5:9] != bytes(4)
    return asks_password or message.startswith((b"Z", b"E"))


def _startup_message(client: socket.socket) -> bytes:
    if not 8 <= (length := int.from_bytes(header := _receive(client, 4))) <= _LONGEST_STARTUP:
        raise UsageError("That is not PostgreSQL's protocol.", "connect without TLS")
    return header + _receive(client, length - 4)


def _receive(source: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (piece := source.recv(size - len(received))):
            raise ConnectionError
        received += piece
    return received


def _report(kind: bytes, severity: str, code: str, text: str, hint: str) -> bytes:
    fields = f"S{severity}\0V{severity}\0C{code}\0Mpgfs: {text}\0H{hint}\0\0".encode(errors="replace")
    return kind + struct.pack("!i", len(fields) + 4) + fields


def _in_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def main() -> None:
    record = registry.read(sys.argv[1])
    assert record
    proxy = Proxy(record, sys.argv[2])
    for descriptor in sys.argv[3:]:
        _in_thread(proxy.accept, socket.socket(fileno=int(descriptor)))
    proxy.checkpoint_when_quiet()


if __name__ == "__main__":
    main()
