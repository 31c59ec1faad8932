"""Runs one command as one step: asks the policy, starts the process, and records how it ended."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from types import TracebackType
from typing import IO, Self

from msgspec.structs import replace

from pgfs.agents import sessions
from pgfs.api.arguments import require_words
from pgfs.api.steps import step_journal
from pgfs.api.steps.run_namespace import Stage, Stream
from pgfs.api.steps.sandbox_jobs import Sandboxed, recipe_for
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError
from pgfs.model.operations import Caller


class Attempt:
    """One command on a stage. Making it waits until the policy lets it run, and leaving its block ends the step."""

    def __init__(
        self,
        stage: Stage,
        caller: Caller,
        command: Sequence[str],
        tool: str = "run",
        is_approved: bool = False,
        notify: step_journal.Notify | None = None,
    ) -> None:
        require_words(command)
        self.stage, self._command, self._is_task = stage, command, tool == "run" and caller.step is None
        self._process: subprocess.Popen[bytes] | Sandboxed | None = None
        self.step: step_journal.OpenStep | None = None
        """None where the stage shows the past."""
        self._variables = {sessions.ACTOR: caller.actor} if caller.is_agent and caller.actor else {}
        if stage.daemon:
            request = step_journal.application(
                caller, tool, shlex.join(command), list(command), stage.place, stage.environment
            )
            self.step = step_journal.OpenStep(stage.daemon, replace(request, is_approved=is_approved), notify)
            self._variables[sessions.STEP] = sessions.step_variable(stage.branch.workspace_uuid, self.step.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        if self.step:
            status = shell_status(self._process.wait()) if self._process else None
            is_cut_short = bool(error and not isinstance(error, PgfsError)) or bool(
                self._process and self._process.wait() < 0
            )
            outcome = "interrupted" if is_cut_short else "done" if status == 0 else "failed"
            self.step.result = error.cause if isinstance(error, PgfsError) else None
            self.step._end(outcome, status, self._process is not None, self._is_task)

    def start(self, stdin: Stream = None, stdout: Stream = None, stderr: Stream = None) -> "subprocess.Popen[bytes]":
        def adopt(pid: int) -> None:
            if self.stage.daemon and self.step:
                self.stage.daemon.ask(protocol.Adopt(self.step.number, pid, self.step._caller), type(None))

        stage = self.stage._replace(environment=self.stage.environment | self._variables)
        self._process = stage.start(self._command, stdin, stdout, stderr, adopt)
        return self._process

    def start_sandboxed(self, streams: Sequence[Stream], master: int | None = None) -> Sandboxed:
        """`master` is that of a terminal among the streams."""
        assert self.step
        stage = self.stage._replace(environment=self.stage.environment | self._variables)
        self._process = Sandboxed(stage, recipe_for(stage, self._command, self.step._caller), streams, master)
        return self._process

    def wait(self, stdin: Stream = None, stdout: Stream = None, stderr: Stream = None) -> int:
        """Starts it, and returns its status."""
        if self.stage.sandbox:
            return shell_status(self.start_sandboxed((stdin, stdout, stderr)).wait())
        return shell_status(self.start(stdin, stdout, stderr).wait())

    def note_inverse(self, inverse: str | None) -> None:
        if inverse is not None and self.step:
            self.step.effect(shlex.join(self._command)[:200].encode(errors="replace").decode(), inverse)


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def tail(output: IO[bytes], size: int) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - size, 0))
    return output.read().decode(errors="replace")
