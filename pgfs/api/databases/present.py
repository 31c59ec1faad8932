"""Reaches a database as it is now, as its clients do."""

import contextlib
import os
from collections.abc import Iterator

from pgfs.api import identity, policy_checks
from pgfs.api.databases import catalog
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.mounts import private_mounts
from pgfs.daemon.control import protocol
from pgfs.daemon.services import postgres
from pgfs.daemon.services.endpoints import EXACT_PORT, Endpoints
from pgfs.model.dsn import Dsn


@contextlib.contextmanager
def database_now(workspace: WorkspaceHandle, name: str) -> Iterator[Dsn]:
    """The branch is mounted during the block. For a confined caller, the role stops being a superuser."""
    workspace.require_writable()
    definition = catalog.definition_of(workspace.history(), name)
    with private_mounts.borrowed(workspace.connection, workspace.branch, ()):
        workspace.find_daemon()
        daemon = workspace.daemon()
        assert daemon
        daemon.ask(protocol.OpenDatabases(), type(None))
        if is_confined(workspace):
            postgres.confine(postgres.start(postgres.serving(daemon), name, definition), name)
        yield Dsn(
            {"host": str(Endpoints(workspace.branch).host()), "port": str(EXACT_PORT), "dbname": name, "user": name}
        )
    workspace.find_daemon()


def is_confined(workspace: WorkspaceHandle) -> bool:
    """Whether the caller is in a sandbox, or is bound by the policy."""
    return bool(identity.confinement()) or policy_checks.in_force(workspace).policy.binds(workspace.caller())


def client_environment(dsn: Dsn) -> dict[str, str]:
    """For PostgreSQL's programs. It has the password, and no variable that could lead them to another server."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PG") or name.startswith("PGFS_")}
    return kept | ({"PGPASSWORD": password} if (password := dsn.settings.get("password")) else {})
