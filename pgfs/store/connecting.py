"""Connects to one host, and says in words why it could not."""

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping

import asyncpg

from pgfs.model.dsn import Dsn
from pgfs.model.dsn_defaults import FILES, SYSTEM_ROOTS
from pgfs.store import passwords, server
from pgfs.store.sessions import Connection

BROKEN = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_CONNECT_SECONDS = 10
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
                password=passwords.find(host) or "",
                timeout=None,  # type: ignore[call-overload]
                server_settings={"application_name": host.settings.get("application_name", "pgfs")},
                target_session_attrs="any",
                connection_class=Connection,
            )
            assert isinstance(connection, Connection)
            _keep_alive(connection, host)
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


def _keep_alive(connection: Connection, host: Dsn) -> None:
    if (link := connection.extra("socket")).family != socket.AF_UNIX:
        for name, (level, option, default) in _TCP.items():
            value = int(host.settings.get(name, default))
            if name.startswith("keepalives_"):
                value = min(value or default, _MOST_KEEPALIVES if name == "keepalives_count" else _LONGEST_KEEPALIVE)
            link.setsockopt(level, option, value)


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
        return passwords.advice(host)
    return "check PGFS_DSN or --dsn, and that the server runs"
