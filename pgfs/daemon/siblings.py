"""The mounts of one branch on this machine."""

import contextlib

from pgfs.daemon import protocol, registry
from pgfs.daemon.client import Daemon
from pgfs.errors import PgfsError
from pgfs.model.reports import Branch


def rouse(branch: Branch, but: str | None = None) -> None:
    """Returns when they show all that is committed. One that fails to will look by itself."""
    for record in registry.records():
        if record.branch.key == branch.key and record.at is None and record.key != but:
            with contextlib.suppress(PgfsError):
                if daemon := Daemon.reach(record):
                    daemon.ask(protocol.CatchUp(), type(None))
