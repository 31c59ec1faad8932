"""Runs a command as one step."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import IO, TYPE_CHECKING, Self

from msgspec.structs import replace

from pgfs.agents import sessions
from pgfs.api import identity
from pgfs.api.steps import step_journal
from pgfs.api.steps.run_namespace import Sandboxing, Stage, Stream, require_words, staged
from pgfs.api.steps.sandbox_jobs import Sandboxed, recipe_for
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError, UsageError
from pgfs.model.credentials import require_known
from pgfs.model.mounts import Run
from pgfs.model.operations import Caller
from pgfs.model.reports import Edit
from pgfs.model.sandboxes import DEFAULT_ACTOR

if TYPE_CHECKING:
    from pgfs.api.edits.revert_replay import ShowEffects
    from pgfs.api.workspace import Workspace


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
        self._stage, self._command, self._is_task = stage, command, tool == "run" and caller.step is None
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
            if self._stage.daemon and self.step:
                self._stage.daemon.ask(protocol.Adopt(self.step.number, pid, self.step._caller), type(None))

        stage = self._stage._replace(environment=self._stage.environment | self._variables)
        self._process = stage.start(self._command, stdin, stdout, stderr, adopt)
        return self._process

    def start_sandboxed(self, streams: Sequence[Stream], master: int | None = None) -> Sandboxed:
        """`master` is that of a terminal among the streams."""
        assert self.step
        stage = self._stage._replace(environment=self._stage.environment | self._variables)
        self._process = Sandboxed(stage, recipe_for(stage, self._command, self.step._caller), streams, master)
        return self._process

    def wait(self, stdin: Stream = None, stdout: Stream = None, stderr: Stream = None) -> int:
        """Starts it, and returns its status."""
        if self._stage.sandbox:
            return shell_status(self.start_sandboxed((stdin, stdout, stderr)).wait())
        return shell_status(self.start(stdin, stdout, stderr).wait())

    def note_inverse(self, inverse: str | None) -> None:
        if inverse is not None and self.step:
            self.step.effect(shlex.join(self._command)[:200].encode(errors="replace").decode(), inverse)

    def take_back(self, workspace: "Workspace", show: "ShowEffects | None" = None) -> Edit | None:
        """Call after its block, and within the stage's."""
        from pgfs.api.edits import revert_replay

        if not self.step:
            return None
        # Under --branch it has no place of its own but the original's, where its inverses are to see it.
        shown = workspace if self._stage.branch == workspace.branch else workspace.on(self._stage.branch)
        return revert_replay.revert_failure(shown, self.step.number, show, self._stage)


def run(
    workspace: "Workspace",
    command: Sequence[str],
    *,
    branch: str | None = None,
    actor: str | None = None,
    rollback_on_failure: bool = False,
    inverse: str | None = None,
    sandbox: bool = False,
    network: bool = True,
    service: bool = False,
    environment: Mapping[str, str] | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    credentials: Sequence[str] = (),
) -> Run:
    """Runs a command as one step, in the directory where the workspace was opened, and waits for it.

    With `branch`, the command sees that branch in place of the workspace's mount. `inverse` is a shell command
    that undoes what it does outside the tree. The streams are open files.

    With `sandbox`, all that it writes outside the tree lands in the branch's layer. A `service` runs there too, but
    this returns once it has started, and a rollback starts it again. `credentials` names the stores, such as "ssh",
    that the sandbox is not to hide.
    """
    if subprocess.PIPE in (stdin, stdout, stderr):
        raise UsageError("Nothing would serve a pipe while the command runs.", "give an open file")
    boxing = sandboxing(sandbox, network, service, rollback_on_failure, credentials)
    caller = runner(workspace, sessions.named_actor(environment or {}) if actor is None else actor, inverse, boxing)
    with staged(workspace, branch, environment, boxing) as stage:
        with Attempt(stage, caller, command) as attempt:
            attempt.note_inverse(inverse)
            status = attempt.wait(stdin, stdout, stderr)
        reverted = attempt.take_back(workspace) if status and rollback_on_failure else None
    return Run(
        stage.branch.workspace, stage.branch.name, status, attempt.step.number if attempt.step else None, reverted
    )


def runner(workspace: "Workspace", actor: str | None, inverse: str | None, sandbox: Sandboxing | None) -> Caller:
    """Refuses bad options before anything is mounted. What runs in a sandbox is always an agent."""
    if inverse is not None:
        step_journal.require_effect(inverse, inverse)
    caller = workspace.caller()
    if sandbox:
        return replace(identity.acting_as(caller, actor or (None if caller.is_agent else DEFAULT_ACTOR)), is_agent=True)
    return identity.acting_as(caller, actor)


def sandboxing(
    sandbox: bool, network: bool, service: bool, rollback_on_failure: bool, credentials: Sequence[str]
) -> Sandboxing | None:
    names = (credentials,) if isinstance(credentials, str) else tuple(credentials)
    require_known(names)
    if names and not (sandbox or service):
        raise UsageError("Only a sandbox hides credentials.", "add --sandbox")
    if not (network or sandbox or service):
        raise UsageError("Only a sandbox can be cut off from the network.", "add --sandbox")
    if service and rollback_on_failure:
        raise UsageError("Nothing waits for a service to fail.", "leave out --rollback-on-failure")
    return Sandboxing(network, service, names) if sandbox or service else None


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def tail(output: IO[bytes], size: int) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - size, 0))
    return output.read().decode(errors="replace")
