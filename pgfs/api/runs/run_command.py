"""`pgfs run`: runs a command as one step, optionally on another branch or in a sandbox."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from pgfs.agents import sessions
from pgfs.api import identity
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.runs.pipes import Pipes, TextMode
from pgfs.api.steps import step_journal
from pgfs.api.steps.command_step import CommandStep, shell_status
from pgfs.api.steps.run_namespace import SandboxOptions, Stream, run_context
from pgfs.api.steps.sandbox_jobs import SandboxedCommand
from pgfs.errors import UsageError
from pgfs.model import paths
from pgfs.model.changes import Edit, Effect
from pgfs.model.credentials import require_known
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike
from pgfs.model.runs import CommandTimeoutError, Run
from pgfs.model.sandboxes import DEFAULT_ACTOR

_LAST_OUTPUT_SECONDS, _LONGEST_VARIABLE = 1, 200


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
    cwd: PathLike | None = None,
    input: bytes | str | None = None,
    capture_output: bool = False,
    text: bool = False,
    encoding: str | None = None,
    errors: str | None = None,
    check: bool = False,
    timeout: float | None = None,
    data: PathLike | Sequence[PathLike] = (),
    ports: Sequence[str] = (),
    no_sandbox: bool = False,
) -> Run:
    """Runs a command as one step, in `cwd` or the directory where the workspace was opened, and waits for it.

    With `branch`, the command sees that branch in place of the workspace's mount. `inverse` is a shell command that
    undoes the command's effects outside the tree.

    The streams, and the arguments from `input` on, are those of subprocess.run(). With `timeout`, the command has a
    session of its own, and its whole process group is killed when the time is up.

    With `sandbox`, everything that the command writes outside the tree goes to the branch's layer. `credentials`
    names the credential stores, such as "ssh", that the sandbox must not hide.

    For a `service`, this call returns once it has started, and a rollback starts it again. It runs in the sandbox,
    unless `no_sandbox` is set. It is stopped while its `data` directories are changed. Each variable in `ports` gets a
    TCP port that is this branch's own.
    """
    options = sandbox_options(sandbox, no_sandbox, network, service, rollback_on_failure, credentials)
    directories, variables = data_directories(workspace, data, service), port_variables(ports)
    streams = _streams(stdin, stdout, stderr, input, capture_output)
    if service and (subprocess.PIPE in streams or timeout is not None):
        raise UsageError("pgfs does not wait for a service, so it has no pipes and no timeout.", "give it open files")
    pipes = Pipes(streams, input, TextMode(encoding, errors) if text or encoding or errors else None)
    caller = caller_for(
        workspace, sessions.named_actor(environment or {}) if actor is None else actor, inverse, options
    )
    with pipes, run_context(workspace, branch, environment, options) as context:
        if cwd is not None:
            context = context.moved_to(workspace.path(cwd))
        with CommandStep(context.with_ports(variables), caller, command) as running:
            running.note_inverse(inverse)
            if service:
                running.start_service(directories)
            code, is_in_time = (0, True) if service else _awaited(running, pipes, timeout)
        reverted = take_back(workspace, running) if (code or not is_in_time) and rollback_on_failure else None
        step = running.step.number if running.step else None
        done = Run(
            context.branch.workspace, context.branch.name, shell_status(code), step,
            reverted, list(command), code, *pipes.collected(is_in_time),
        )  # fmt: skip
    if timeout is not None and not is_in_time:
        raise CommandTimeoutError(done, timeout)
    if check:
        done.check_returncode()
    return done


def _streams(
    stdin: Stream, stdout: Stream, stderr: Stream, input: bytes | str | None, capture_output: bool
) -> tuple[Stream, Stream, Stream]:
    if input is not None and stdin is not None:
        raise UsageError("A command cannot have both `input` and `stdin`.", "leave one out")
    if capture_output and (stdout, stderr) != (None, None):
        raise UsageError("`capture_output` sets both `stdout` and `stderr`.", "give stdout=subprocess.PIPE instead")
    if capture_output:
        stdout = stderr = subprocess.PIPE
    return stdin if input is None else subprocess.PIPE, stdout, stderr


def _awaited(running: CommandStep, pipes: Pipes, timeout: float | None) -> tuple[int, bool]:
    """Starts the command. Returns its return code, and whether it and its output ended in time."""
    process: subprocess.Popen[bytes] | SandboxedCommand
    if running.context.sandbox:
        process = running.start_sandboxed(pipes.streams)
        kill = partial(process.send_signal, signal.SIGKILL, to_group=True)
    else:
        stdin, stdout, stderr = pipes.streams
        process = running.start(stdin, stdout, stderr, new_session=timeout is not None)
        kill = partial(os.killpg, process.pid, signal.SIGKILL)
    pipes.start()
    if timeout is None:
        return process.wait(), pipes.drain(None)
    deadline, is_late = time.monotonic() + timeout, threading.Event()

    def end() -> None:
        is_late.set()
        with contextlib.suppress(ProcessLookupError):
            kill()

    (timer := threading.Timer(timeout, end)).start()
    try:
        code = process.wait()
        if not pipes.drain(deadline):
            end()
            pipes.drain(time.monotonic() + _LAST_OUTPUT_SECONDS)
    except BaseException:
        end()  # in a session of its own, the command gets no Ctrl-C
        raise
    finally:
        timer.cancel()
        timer.join()
    return code, not is_late.is_set()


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
    sandbox: bool, no_sandbox: bool, network: bool, service: bool, rollback_on_failure: bool, credentials: Sequence[str]
) -> SandboxOptions | None:
    """Checks the options that concern the sandbox. None for a run without one."""
    names = (credentials,) if isinstance(credentials, str) else tuple(credentials)
    require_known(names)
    if sandbox and no_sandbox:
        raise UsageError("--sandbox and --no-sandbox contradict each other.", "leave one out")
    sandbox = sandbox or (service and not no_sandbox)
    if names and not sandbox:
        raise UsageError("Only a sandbox hides credentials.", "add --sandbox")
    if not (network or sandbox):
        raise UsageError("Only a sandbox can be cut off from the network.", "add --sandbox")
    if service and rollback_on_failure:
        raise UsageError(
            "pgfs does not wait for a service, so it cannot revert one that fails.", "leave out --rollback-on-failure"
        )
    return SandboxOptions(network, names) if sandbox else None


def data_directories(workspace: WorkspaceHandle, given: PathLike | Sequence[PathLike], service: bool) -> list[bytes]:
    found = [paths.in_tree(workspace.path(path)) for path in paths.each(given)]
    if found and not service:
        raise UsageError("Only a service has a data directory.", "add --service")
    return paths.topmost(found)


def port_variables(given: Sequence[str]) -> list[str]:
    variables = [given] if isinstance(given, str) else list(given)
    for variable in variables:
        if not (variable.isascii() and variable.isidentifier() and len(variable) < _LONGEST_VARIABLE):
            cause = f"{variable!r} is not the name of a variable."
            raise UsageError(cause, "pgfs chooses the number: give a name such as PORT, without a $")
    return variables
