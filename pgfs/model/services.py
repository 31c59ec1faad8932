"""How to start a program that a mount keeps running outside the sandbox."""

import errno
import os
import signal
from shlex import quote
from typing import Self

import msgspec

from pgfs.errors import CommandNotExecutableError, CommandNotFoundError, PgfsError
from pgfs.model.branches import Branch
from pgfs.model.sandboxes import CommandSpec


class ServiceSpec(msgspec.Struct, frozen=True):
    name: str
    """Unique in its mount, and fit for a file's name."""
    command: list[bytes]
    variables: dict[str, str] = {}
    data: list[bytes] = []
    """Directories of the tree that nothing may change while it runs. It is stopped for such a change."""
    stop_signal: int = signal.SIGTERM
    is_database: bool = False
    """It is a development database's server, which starts again with the next connection."""
    recipe: CommandSpec | None = None
    """Only a user's service has one."""

    @classmethod
    def of(cls, recipe: CommandSpec) -> Self:
        return cls(f"step.{recipe.caller.step}", recipe.command, data=recipe.data, recipe=recipe)

    @property
    def directory(self) -> bytes:
        return self.recipe.directory if self.recipe else b"/"

    @property
    def environment(self) -> dict[str, str]:
        """A recipe has bytes, since a user's variables need not be UTF-8."""
        given = self.recipe.environment if self.recipe else ()
        return self.variables | dict(os.fsdecode(each).partition("=")[::2] for each in given)


def start_failure(report: str, program: str, directory: object, branch: Branch) -> PgfsError:
    """The error for a report of sandbox/plain_run.py."""
    phase, number = report.split()
    reason = os.strerror(int(number))
    if phase == "namespace":
        return PgfsError(
            f"This machine does not let you make a mount namespace: {reason}.",
            "pgfs doctor says how to allow it; or mount the branch, and work there",
        )
    if phase == "bind":
        return PgfsError(f"Cannot show {branch} at {directory}: {reason}.", "pgfs status")
    if phase == "directory":
        return PgfsError(f"Cannot enter {directory} on {branch}: {reason}.", "start in a directory that the branch has")
    if int(number) == errno.ENOENT:
        cause = f"There is no command {quote(program)} on {branch}, or no interpreter for it."
        return CommandNotFoundError(cause, "check its name and PATH; for shell syntax, use sh -c")
    return CommandNotExecutableError(f"Cannot run {quote(program)}: {reason}.", "check that it is executable")
