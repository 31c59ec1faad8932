"""The private server."""

from pgfs.api import locating
from pgfs.api.connection import Connection
from pgfs.errors import PgfsError
from pgfs.model.reports import ServerStatus
from pgfs.store.server import PrivateServer


def start() -> ServerStatus:
    with Connection(None) as connection:
        _ = connection.database
    return status()


def stop(force: bool = False) -> bool:
    """Returns whether it was running. Forced, mounts queue their writes until it is started again."""
    if not force and (users := locating.daemons(lambda record: record.server is None)):
        raise PgfsError(
            f"The private server is in use by the mount at {users[0].record.path}.",
            "unmount it first, or use pgfs server stop --force",
        )
    return PrivateServer().stop()


def status() -> ServerStatus:
    return PrivateServer().status()


def dsn() -> str:
    """Starts the server, so that the DSN works."""
    with Connection(None) as connection:
        return str(connection.database.dsn)
