"""The mounts of one branch on this machine."""

import contextlib
from typing import TypeVar

from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon, ask_within
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch

T = TypeVar("T")


def rouse(branch: Branch, but: str | None = None) -> None:
    """Returns when they show all that is committed. One that fails to will look by itself."""
    for record in registry.records():
        if record.branch.key == branch.key and record.at is None and record.key != but:
            with contextlib.suppress(PgfsError):
                if daemon := Daemon.reach(record):
                    daemon.ask(protocol.CatchUp(), type(None))


def gather(branch: Branch, but: str, request: protocol.Request, answer: type[list[T]], seconds: float) -> list[T]:
    """The answers of the others that write it, joined. One that does not answer adds nothing."""
    found: list[T] = []
    for record in registry.records():
        if record.branch.key == branch.key and record.writes and record.key != but:
            with contextlib.suppress(PgfsError):
                found += ask_within(record, request, answer, seconds)
    return found
