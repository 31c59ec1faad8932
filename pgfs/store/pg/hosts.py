"""Connects to the right one of a DSN's hosts, and explains each failure.

asyncpg would try the hosts one after the other, so a silent one would use up the whole timeout. Here they race.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping

import asyncpg

from pgfs.errors import UnavailableError
from pgfs.model.dsn import FILES, SYSTEM_ROOTS, Dsn
from pgfs.store.pg import password_file
from pgfs.store.pg.asyncpg_internals import Connection
from pgfs.store.private_server import server

BROKEN = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_CONNECT_SECONDS = 10
_HEAD_START_SECONDS = 0.25
_PATIENCE_SECONDS = 2
_LOOKING_SECONDS = 2
_SEND_BUFFER = 4 << 20
"""With room for most of a batch, the client and the server seldom wake each other. The kernel may grant less."""
# By libpq's names. The kernel's defaults take two hours to notice a machine that has gone.
_TCP = {
    "keepalives": (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    "keepalives_idle": (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    "keepalives_interval": (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2),
    "keepalives_count": (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5),
    "tcp_user_timeout": (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 20_000),
}
_LONGEST_KEEPALIVE, _MOST_KEEPALIVES = 32767, 127
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and for an address


class Unreachable(Exception):
    """Its arguments are a reason and a hint."""


async def connect(host: Dsn, settings: Mapping[str, str]) -> Connection:
    if host.private:
        await asyncio.to_thread(server.PrivateServer().revive)
    connection = None
    try:
        async with asyncio.timeout(int(host.settings.get("connect_timeout", 0)) or _CONNECT_SECONDS) as limit:
            connection = await asyncpg.connect(
                _with_certificates(host).for_driver(),
                password=password_file.find(host) or "",
                timeout=None,  # type: ignore[call-overload]
                server_settings={"application_name": host.settings.get("application_name", "pgfs")},
                target_session_attrs="any",
                connection_class=Connection,
            )
            assert isinstance(connection, Connection)
            _tune_socket(connection, host)
            await connection.set_up(host, settings)
        return connection
    except BaseException as error:
        if connection:
            connection.terminate()
        if not isinstance(error, (*BROKEN, asyncpg.PostgresError, ValueError)):
            raise
        if connection and limit.expired():
            raise Unreachable("it took the login, but no query", "a pooler may lack a free session") from None
        raise Unreachable(describe(error), _advice(host, error)) from None


def describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused: {error.verify_message.rstrip('.')}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {(error.reason or 'a certificate or key cannot be read').lower().replace('_', ' ')}"
    if isinstance(error, OSError) and error.errno and error.errno > 0 and type(error).__module__ == "builtins":
        return os.strerror(error.errno).lower()
    return (getattr(error, "message", None) or str(error) or type(error).__name__).splitlines()[0].rstrip(".")


def _with_certificates(host: Dsn) -> Dsn:
    settings = dict(host.settings)
    if settings.get("sslrootcert") == SYSTEM_ROOTS:
        # Anyone can get a certificate from those authorities, so only the name in it proves anything.
        if settings.setdefault("sslmode", "verify-full") != "verify-full":
            raise Unreachable("sslrootcert=system needs sslmode=verify-full", "leave sslmode out")
        paths = ssl.get_default_verify_paths()
        settings["sslrootcert"] = paths.cafile or paths.openssl_cafile
    if settings.get("sslmode") != "disable" and not settings.get("host", "").startswith("/"):
        for key in FILES:
            if key.startswith("ssl") and key in settings and not os.access(settings[key], os.R_OK):
                raise Unreachable(f"its {key} {settings[key]} cannot be read", "check that path")
    return Dsn(settings)


def _tune_socket(connection: Connection, host: Dsn) -> None:
    if (link := connection.extra("socket")).family != socket.AF_UNIX:
        for name, (level, option, default) in _TCP.items():
            value = int(host.settings.get(name, default))
            if name.startswith("keepalives_"):
                value = min(value or default, _MOST_KEEPALIVES if name == "keepalives_count" else _LONGEST_KEEPALIVE)
            link.setsockopt(level, option, value)
    else:  # TCP sizes its buffer by itself, and a fixed size would stop that
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)


def _advice(host: Dsn, error: BaseException) -> str:
    if host.private:
        return "pgfs server start"
    if isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _WRONG_NAME:
        return "give the host by a name that its certificate has"
    if isinstance(error, ssl.SSLCertVerificationError) or "root certificate" in str(error):
        return "set sslrootcert to the file of the authority that signed the server's certificate, or to system"
    if isinstance(error, ssl.SSLError):
        return "check the DSN's sslrootcert, sslcert, sslkey and sslpassword"
    if "rejected SSL upgrade" in str(error):
        return "turn TLS on in the server, or leave sslmode out"
    # PgBouncer has one code for all its errors.
    if isinstance(error, asyncpg.InvalidPasswordError) or "authentication failed" in str(error):
        return password_file.advice(host)
    return "check PGFS_DSN or --dsn, and that the server runs"


class Hosts:
    def __init__(self, dsn: Dsn, settings: Mapping[str, str]) -> None:
        self._dsn = dsn
        self._settings = settings
        self._hosts = dsn.hosts()
        """The latest that worked comes first."""
        self._wanted = self._hosts[0].settings.get("target_session_attrs")
        self._has_met_primary = self._has_met_standby = False

    @property
    def may_fail_over(self) -> bool:
        return len(self._hosts) > 1 and self._has_met_primary and self._wanted in (None, "primary", "read-write")

    async def connect(self) -> Connection:
        # A deposed primary may still answer as one, and must not win because its successor is a little slow.
        connection = await self._race(self._hosts, _PATIENCE_SECONDS if self.may_fail_over else _HEAD_START_SECONDS)
        self._hosts.sort(key=lambda host: host is not connection.host)
        self._has_met_standby |= connection.is_standby
        self._has_met_primary |= not connection.is_standby
        return connection

    async def until_replaced(self, busy: Connection) -> None:
        """Returns when another server has become the primary. A frozen or cut-off one never says so itself."""
        while True:
            try:
                other = await self._race(sorted(self._hosts, key=lambda host: host is not busy.host), _PATIENCE_SECONDS)
            except UnavailableError:
                pass
            else:
                is_read_only = other.is_read_only  # a closed connection no longer tells
                other.terminate()
                is_same = other.host is busy.host or (other.is_pooled and other.server_started == busy.server_started)
                if not (is_same or is_read_only):
                    self._hosts.sort(key=lambda host: host is not other.host)
                    return
            await asyncio.sleep(_LOOKING_SECONDS)

    async def _race(self, hosts: list[Dsn], head_start: float) -> Connection:
        """Each host is tried when the one before has failed, or has had its head start."""
        loop, waiting = asyncio.get_running_loop(), list(hosts)
        attempts: dict[asyncio.Task[Connection], Dsn] = {}
        failures: dict[Dsn, tuple[str, str]] = {}
        spare: list[Connection] = []
        chosen, deadline = None, None
        try:
            while waiting or attempts:
                if waiting:
                    host = waiting.pop(0)
                    attempts[loop.create_task(connect(host, self._settings))] = host
                timeout = head_start if waiting else deadline and max(deadline - loop.time(), 0)
                done, _ = await asyncio.wait(attempts, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                if not (done or waiting):
                    failures |= dict.fromkeys(attempts.values(), ("it did not answer in time", ""))
                    break
                for attempt in done:
                    host = attempts.pop(attempt)
                    try:
                        connection = attempt.result()
                    except Unreachable as error:
                        failures[host] = error.args
                        continue
                    spare.append(connection)
                    if self._suits(connection):
                        return (chosen := connection)
                    failures[host] = self._objection(connection)
                    if self._will_do_alone():
                        deadline = deadline or loop.time() + _PATIENCE_SECONDS
            if spare and (self._will_do_alone() or (len(spare) == len(hosts) and self._may_be_replicas())):
                return (chosen := spare[0])
            raise self._failure([(host, *failures[host]) for host in hosts])
        finally:
            for attempt in attempts:
                attempt.cancel()
                attempt.add_done_callback(_discard)
            for connection in spare:
                if connection is not chosen:
                    connection.terminate()

    def _suits(self, connection: Connection) -> bool:
        match self._wanted:
            case "any":
                return True
            case "standby" | "prefer-standby":
                return connection.is_standby
            case "read-only":
                return connection.is_read_only
            case "primary":
                return not connection.is_standby
            case "read-write":
                return not connection.is_read_only
        return not (connection.is_read_only if len(self._hosts) > 1 else connection.is_standby)

    def _may_be_replicas(self) -> bool:
        """A standby will do only until the primary has been used: after that, its lag would look like lost history."""
        return self._wanted is None and not self._has_met_primary

    def _will_do_alone(self) -> bool:
        """Whether a host that does not suit is taken although another has not answered."""
        return self._wanted == "prefer-standby" or (self._has_met_standby and self._may_be_replicas())

    def _objection(self, connection: Connection) -> tuple[str, str]:
        reason = "a standby" if connection.is_standby else "read-only" if connection.is_read_only else "the primary"
        if self._wanted:
            return f"it is {reason}", f"the DSN has target_session_attrs={self._wanted}"
        return f"it is {reason}", "wait for a primary; to read from a standby, add target_session_attrs=prefer-standby"

    def _failure(self, failures: list[tuple[Dsn, str, str]]) -> UnavailableError:
        if len(failures) == 1:
            return UnavailableError(f"Cannot connect to {self._dsn}: {failures[0][1]}.", failures[0][2])
        reasons = "; ".join(f"{host.place}: {reason}" for host, reason, _ in failures)
        hints = "; ".join(dict.fromkeys(hint for _, _, hint in failures if hint))
        return UnavailableError(f"Cannot connect to any host of {self._dsn}: {reasons}.", hints)


def _discard(attempt: asyncio.Task[Connection]) -> None:
    if not attempt.cancelled() and not attempt.exception():
        attempt.result().terminate()
