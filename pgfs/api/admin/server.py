"""Starts, stops and upgrades the private PostgreSQL server."""

from pgfs.api import discovery, read_checks
from pgfs.api.connection import ServerConnection
from pgfs.api.mounts import idle_mounts
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, RefusedError
from pgfs.model.progress import Show, unseen
from pgfs.model.server import ServerStatus, ServerUpgrade
from pgfs.store.private_server.server import PrivateServer


def start() -> ServerStatus:
    with ServerConnection(None) as connection:
        _ = connection.database
    return status()


def stop(force: bool = False) -> bool:
    """Returns whether the server was running. With `force`, mounts queue their writes until it is started again."""
    if not force and all(daemon.record.private for daemon in discovery.daemons(_uses_it)):
        idle_mounts.remove(_uses_it)
    if not force and (use := _reason_in_use()):
        raise PgfsError(use, "unmount it first, or use pgfs server stop --force")
    return PrivateServer().stop()


def upgrade(*, force: bool = False, dry_run: bool = False, progress: Show = unseen) -> ServerUpgrade:
    """Upgrades to the newest installed PostgreSQL. With `force`, mounts work as in an outage until it is done."""
    from pgfs.store.private_server import server_upgrade

    use = (
        None if force else _reason_in_use()
    )  # asked first: a daemon may be waiting for the lock that the upgrade takes

    def require_unused() -> None:
        if use:
            raise RefusedError(use, "run pgfs unmount --all first and pgfs mount --all afterwards, or add --force")

    return server_upgrade.upgrade(dry_run, require_unused, progress)


def _uses_it(record: Record) -> bool:
    return record.server is None


def _reason_in_use() -> str | None:
    users = discovery.daemons(_uses_it)
    return f"The private server is in use by the mount at {users[0].record.path}." if users else None


def status() -> ServerStatus:
    return PrivateServer().status()


def dsn() -> str:
    """Starts the server, so that the DSN works."""
    with ServerConnection(None) as connection:
        read_checks.require_whole_database(connection, "connect to the database")
        return str(connection.database.dsn)
