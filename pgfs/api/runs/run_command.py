"""Runs a command as one step."""

import subprocess
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from pgfs.agents import sessions
from pgfs.api import identity
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.steps import step_journal
from pgfs.api.steps.attempts import Attempt
from pgfs.api.steps.run_namespace import Sandboxing, Stream, staged
from pgfs.errors import UsageError
from pgfs.model.changes import Edit, Effect
from pgfs.model.credentials import require_known
from pgfs.model.mounts import Run
from pgfs.model.operations import Caller
from pgfs.model.sandboxes import DEFAULT_ACTOR


def run(
    workspace: WorkspaceHandle,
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
        reverted = take_back(workspace, attempt) if status and rollback_on_failure else None
    return Run(
        stage.branch.workspace, stage.branch.name, status, attempt.step.number if attempt.step else None, reverted
    )


def take_back(
    workspace: WorkspaceHandle, attempt: Attempt, show: Callable[[list[Effect]], None] | None = None
) -> Edit | None:
    """Reverts a failed command's step. Call this after the attempt's block, but while its branch is still mounted."""
    from pgfs.api.edits import revert_replay

    if not attempt.step:
        return None
    # With --branch, the inverses must see that branch where the command saw it.
    stage = attempt.stage
    shown = workspace if stage.branch == workspace.branch else workspace.on(stage.branch)
    return revert_replay.revert_failure(shown, attempt.step.number, show, stage)


def runner(workspace: WorkspaceHandle, actor: str | None, inverse: str | None, sandbox: Sandboxing | None) -> Caller:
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
