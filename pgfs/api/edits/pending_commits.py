"""Makes a branch's running databases write out the commits that they hold only in memory."""

from contextlib import suppress

from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.services import postgres
from pgfs.daemon.services.endpoints import PORT, Endpoints
from pgfs.errors import PgfsError

_FLUSH = "do $$ begin if pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn() then checkpoint; end if; end $$"


def write_out(workspace: WorkspaceHandle) -> None:
    """A commit with synchronous_commit = off reaches the tree a moment later, and a revert must not miss it."""
    endpoints = Endpoints(workspace.branch)
    for socket in endpoints.directory.glob(f"*/.s.PGSQL.{PORT}") if workspace.daemon() else ():
        with suppress(OSError, PgfsError):  # a server that is starting or ending holds none
            postgres.execute(endpoints.server_host(socket.parent.name), _FLUSH)
