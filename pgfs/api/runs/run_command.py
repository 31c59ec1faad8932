"""`pgfs run`: runs a command as one step, optionally on another branch or in a sandbox."""

import subprocess
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from pgfs.agents import sessions
from pgfs.api import identity
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.steps import step_journal
from pgfs.api.steps.command_step import CommandStep
from pgfs.api.steps.run_namespace import SandboxOptions, Stream, run_context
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

    With `branch`, the command sees that branch in place of the workspace's mount. `inverse` is a shell command that
    undoes the command's effects outside the tree. The streams must be open files, not pipes.

    With `sandbox`, everything that the command writes outside the tree goes to the branch's layer. A `service` runs in
    the sandbox too, but this call returns once it has started, and a rollback starts it again. `credentials` names the
    credential stores, such as "ssh", that the sandbox must not hide.
    """
    if subprocess.PIPE in (stdin, stdout, stderr):
        raise UsageError("A stream cannot be a pipe, since run() would not read or write it.", "give an open file")
    options = sandbox_options(sandbox, network, service, rollback_on_failure, credentials)
    caller = caller_for(
        workspace, sessions.named_actor(environment or {}) if actor is None else actor, inverse, options
    )
    with run_context(workspace, branch, environment, options) as context:
        with CommandStep(context, caller, command) as running:
            running.note_inverse(inverse)
            status = running.wait(stdin, stdout, stderr)
        reverted = take_back(workspace, running) if status and rollback_on_failure else None
    return Run(
        context.branch.workspace, context.branch.name, status, running.step.number if running.step else None, reverted
    )


def take_back(
    workspace: WorkspaceHandle, running: CommandStep, show: Callable[[list[Effect]], None] | None = None
) -> Edit | None:
    """Reverts a failed command's step. Call this after the step's block, but while its branch is still mounted."""
    from pgfs.api.edits import revert_replay

    if not running.step:
        return None
    # With --branch, the inverses must see that branch where the command saw it.
    context = running.context
    shown = workspace if context.branch == workspace.branch else workspace.for_branch(context.branch)
    return revert_replay.revert_failure(shown, running.step.number, show, context)


def caller_for(
    workspace: WorkspaceHandle, actor: str | None, inverse: str | None, sandbox: SandboxOptions | None
) -> Caller:
    """Who the command runs as; in a sandbox, always an agent. Refuses a bad inverse before anything is mounted."""
    if inverse is not None:
        step_journal.require_effect(inverse, inverse)
    caller = workspace.caller()
    if sandbox:
        return replace(identity.acting_as(caller, actor or (None if caller.is_agent else DEFAULT_ACTOR)), is_agent=True)
    return identity.acting_as(caller, actor)


def sandbox_options(
    sandbox: bool, network: bool, service: bool, rollback_on_failure: bool, credentials: Sequence[str]
) -> SandboxOptions | None:
    """Checks the options that concern the sandbox. None for a run without one."""
    names = (credentials,) if isinstance(credentials, str) else tuple(credentials)
    require_known(names)
    if names and not (sandbox or service):
        raise UsageError("Only a sandbox hides credentials.", "add --sandbox")
    if not (network or sandbox or service):
        raise UsageError("Only a sandbox can be cut off from the network.", "add --sandbox")
    if service and rollback_on_failure:
        raise UsageError(
            "pgfs does not wait for a service, so it cannot revert one that fails.", "leave out --rollback-on-failure"
        )
    return SandboxOptions(network, service, names) if sandbox or service else None
