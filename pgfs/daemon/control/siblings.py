"""Sends a request to all of this machine's mounts of one branch."""

import contextlib
from typing import TypeVar

from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon, ask_within
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch

T = TypeVar("T")


def catch_up(branch: Branch, but: str | None = None) -> None:
    """Makes the mounts catch up with the branch's head. A failure is ignored, since each also polls the branch."""
    for record in registry.records():
        if record.branch.key == branch.key and record.at is None and record.key != but:
            with contextlib.suppress(PgfsError):
                if daemon := Daemon.reach(record):
                    daemon.ask(protocol.CatchUp(), type(None))


def gather(branch: Branch, but: str, request: protocol.Request, answer: type[list[T]], seconds: float) -> list[T]:
    """Asks the other writable mounts, and joins their answers. A mount that does not answer is left out."""
    found: list[T] = []
    for record in registry.records():
        if record.branch.key == branch.key and record.writes and record.key != but:
            with contextlib.suppress(PgfsError):
                found += ask_within(record, request, answer, seconds)
    return found
