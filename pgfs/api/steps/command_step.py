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
from pgfs.api.steps.run_namespace import RunContext, Stream
from pgfs.api.steps.sandbox_jobs import SandboxedCommand, command_spec
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError
from pgfs.model.operations import Caller
from pgfs.model.sandboxes import Process


class CommandStep:
    """One command, run as one step. Creating it waits until the policy allows the command. Leaving its block ends the
    step.
    """

    def __init__(
        self,
        context: RunContext,
        caller: Caller,
        command: Sequence[str],
        tool: str = "run",
        is_approved: bool = False,
        notify: step_journal.Notify | None = None,
    ) -> None:
        require_words(command)
        self.context, self._command, self._is_task = context, command, tool == "run" and caller.step is None
        self._process: subprocess.Popen[bytes] | SandboxedCommand | None = None
        self._is_service = False
        self.step: step_journal.OpenStep | None = None
        """None in a read-only mount, which has no steps."""
        self._variables = {sessions.ACTOR: caller.actor} if caller.is_agent and caller.actor else {}
        if context.daemon:
            request = step_journal.begin_request(
                caller, tool, shlex.join(command), list(command), context.place, context.environment
            )
            self.step = step_journal.OpenStep(context.daemon, replace(request, is_approved=is_approved), notify)
            self._variables[sessions.STEP] = sessions.step_variable(context.branch.workspace_uuid, self.step.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        if self.step:
            status = shell_status(self._process.wait()) if self._process else 0 if self._is_service else None
            is_cut_short = bool(error and not isinstance(error, PgfsError)) or bool(
                self._process and self._process.wait() < 0
            )
            outcome = "interrupted" if is_cut_short else "done" if status == 0 else "failed"
            self.step.result = error.cause if isinstance(error, PgfsError) else None
            self.step._end(outcome, status, status is not None, self._is_task)

    def start(
        self, stdin: Stream = None, stdout: Stream = None, stderr: Stream = None, new_session: bool = False
    ) -> "subprocess.Popen[bytes]":
        def adopt(pid: int) -> None:
            if self.context.daemon and self.step:
                self.context.daemon.ask(protocol.Adopt(self.step.number, pid, self.step._caller), type(None))

        context = self.context._replace(environment=self.context.environment | self._variables)
        self._process = context.start(self._command, stdin, stdout, stderr, adopt, new_session)
        return self._process

    def start_sandboxed(self, streams: Sequence[Stream], master: int | None = None) -> SandboxedCommand:
        """If one of the streams is a terminal, `master` is that terminal's master side."""
        assert self.step
        context = self.context._replace(environment=self.context.environment | self._variables)
        self._process = SandboxedCommand(
            context, command_spec(context, self._command, self.step._caller), streams, master
        )
        return self._process

    def start_service(self, data: Sequence[bytes]) -> Process:
        """Leaves the command to the mount. `data` has its data directories, from the tree's root."""
        if not (self.step and self.context.daemon):
            raise PgfsError("A read-only mount cannot keep a service.", "run it on a branch, with --branch")
        context = self.context._replace(environment=self.context.environment | self._variables)
        recipe = replace(command_spec(context, self._command, self.step._caller), is_service=True, data=list(data))
        started = self.context.daemon.ask(protocol.LaunchService(recipe), Process)
        self._is_service = True
        return started

    def wait(self, stdin: Stream = None, stdout: Stream = None, stderr: Stream = None) -> int:
        """Starts the command, waits for it, and returns its exit status as a shell would report it."""
        if self.context.sandbox:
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
