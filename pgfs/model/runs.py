"""The result of Workspace.run(), and the errors that `check` and `timeout` ask for."""

import shlex
import subprocess
from typing import Any

import msgspec

from pgfs.errors import PgfsError
from pgfs.model.changes import Edit


class Run(msgspec.Struct, frozen=True):
    workspace: str
    branch: str
    exit_status: int
    """As a shell gives it: 128 + N if signal N ended the command."""
    step: int | None
    """None in a mount of the past."""
    reverted: Edit | None = None
    """The revert of the step, if the command failed with --rollback-on-failure."""
    args: list[str] = []
    returncode: int = 0
    """As subprocess gives it: -N if signal N ended the command."""
    stdout: Any = None
    """If it was captured: bytes, or with `text` a str."""
    stderr: Any = None

    def check_returncode(self) -> None:
        if self.returncode:
            raise CommandFailedError(self)


class CommandFailedError(PgfsError, subprocess.CalledProcessError):
    """A command exited with a status other than 0. `run` has its step and its output."""

    def __init__(self, run: Run) -> None:
        subprocess.CalledProcessError.__init__(self, run.returncode, run.args, run.stdout, run.stderr)
        self.run, self.hint = run, _hint(run)
        self.cause = f"{shlex.join(run.args)} exited with status {run.exit_status}."

    def __str__(self) -> str:
        return self.cause


class CommandTimeoutError(PgfsError, subprocess.TimeoutExpired):
    """A command took too long, and was killed. `run` has its step and its output so far."""

    def __init__(self, run: Run, timeout: float) -> None:
        subprocess.TimeoutExpired.__init__(self, run.args, timeout, run.stdout, run.stderr)
        self.run, self.hint = run, _hint(run)
        self.cause = f"{shlex.join(run.args)} was killed after {timeout:g} s."

    def __str__(self) -> str:
        return self.cause


def _hint(run: Run) -> str:
    return f"pgfs steps {run.step} shows what it did" if run.step else "the error's `run` has its output"
