import os
import signal
from typing import TYPE_CHECKING

import click

from pgfs.cli import output, values
from pgfs.cli.options import exit_on_signals, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import PgfsError

if TYPE_CHECKING:
    from pgfs.api.handle import WorkspaceHandle
    from pgfs.api.steps.command_step import CommandStep

_OWN_FAILURE = 125
_SENT_BY_KERNEL = 0x80
_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


class _Wrapper(Command):
    """Makes pgfs's own failures exit with 125 or more, since the usual statuses belong to the command being run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _own(PgfsError(error.format_message(), "pgfs run --help")) from None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except PgfsError as error:
            raise _own(error) from None
        except OSError as error:
            raise _own(PgfsError(f"Cannot run the command: {error}.", "pgfs doctor")) from None


def _own(error: PgfsError) -> PgfsError:
    error.exit_status = max(error.exit_status, _OWN_FAILURE)
    return error


@click.command(cls=_Wrapper, context_settings={"allow_interspersed_args": False})
@click.argument("command", type=values.PATH, metavar="-- CMD [ARGUMENT...]", nargs=-1, required=True)
@click.option("--branch", type=values.BRANCH, metavar="NAME", help="Run CMD on this branch instead of the current one.")
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Log CMD's changes under this name.")
@click.option("--rollback-on-failure", is_flag=True, help="If CMD fails, revert its changes. Other changes stay.")
@click.option("--inverse", metavar="CMD", help="A shell command that undoes what CMD does outside the tree.")
@click.option(
    "--sandbox",
    is_flag=True,
    help="Run CMD in a sandbox, which also stores in the branch what CMD writes outside the tree.",
)
@click.option(
    "--no-network", is_flag=True, help="Give the sandboxed CMD no network, except its own loopback interface."
)
@click.option("--service", is_flag=True, help="Leave CMD running in the sandbox, and start it again after a rollback.")
@click.option("--no-sandbox", is_flag=True, help="Run the service outside the sandbox.")
@click.option(
    "--data",
    type=values.PATH,
    multiple=True,
    metavar="DIR",
    help="The service keeps its data here, so stop it while pgfs changes DIR. May be repeated.",
)
@click.option(
    "--port",
    "ports",
    multiple=True,
    metavar="VARIABLE",
    help="Set VARIABLE to a TCP port that stays the same, and differs in each fork. May be repeated.",
)
@click.option(
    "--credentials",
    multiple=True,
    metavar="NAME",
    help="Let the sandbox see these credentials, such as ssh-agent, gh, npm or aws. May be repeated.",
)
@place_options
def run(
    command: tuple[str, ...],
    branch: str | None,
    actor: str | None,
    rollback_on_failure: bool,
    inverse: str | None,
    sandbox: bool,
    no_network: bool,
    service: bool,
    no_sandbox: bool,
    data: tuple[str, ...],
    ports: tuple[str, ...],
    credentials: tuple[str, ...],
) -> int:
    """Run a command as one step, which you can revert by itself.

    With --branch, CMD sees that branch at the path of this mount, so absolute paths, such as those in a venv,
    do not lead back to this branch. The other branch need not be mounted.

    With --sandbox, CMD cannot change the host's files: what it writes outside the tree is stored in the
    branch. A rollback then also takes back what CMD installed or wrote to /tmp or your home, and stops what
    it left running. Credentials such as ~/.ssh are hidden in the sandbox.

    The exit status is that of CMD. It is 125 if pgfs refused or failed, 126 if CMD cannot be run, and 127 if
    CMD is not found.

    Examples:
        pgfs run --rollback-on-failure -- npm update
        pgfs run --branch try-1 --sandbox -- make test
        pgfs run --service --no-sandbox --port PORT -- npm run dev
    """
    from pgfs.api.runs import run_command
    from pgfs.api.steps import command_step, run_namespace
    from pgfs.sandbox import plain_run

    plain_run.restore_locale()
    exit_on_signals()
    workspace = open_workspace()
    sandboxing = run_command.sandbox_options(
        sandbox, no_sandbox, not no_network, service, rollback_on_failure, credentials
    )
    directories, variables = run_command.data_directories(workspace, data, service), run_command.port_variables(ports)
    caller = run_command.caller_for(workspace, actor, inverse, sandboxing)
    with run_namespace.run_context(workspace, branch, None, sandboxing) as stage:
        workspace.connection.close()  # its thread would take signals, and a run can last for days
        with command_step.CommandStep(stage.with_ports(variables), caller, command, notify=output.note) as attempt:
            attempt.note_inverse(inverse)
            if service:
                started = attempt.start_service(directories)
                given = "".join(f", with {name}={port}" for name, port in started.ports.items())
                output.note(f"Started service {started.service}{given}. Its output goes to {started.log}")
                returncode, interrupted = 0, False
            elif sandboxing:
                from pgfs.cli import sandbox_terminal

                returncode, interrupted = sandbox_terminal.attend(attempt)
            else:
                returncode, interrupted = _attend(attempt)
        if returncode and rollback_on_failure:
            _take_back(attempt, workspace)
    if interrupted and returncode == -signal.SIGINT:
        # A shell leaves its loop at Ctrl-C only if its child died of it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
    return command_step.shell_status(returncode)


def _attend(attempt: "CommandStep") -> tuple[int, bool]:
    """Waits for the command, and passes signals on. Returns its return code, and whether a key sent a signal.

    A signal from a key, such as Ctrl-C, is not passed on, since the terminal sends it to the command too.
    """
    awaited, interrupted = {*_PASSED_ON, signal.SIGCHLD}, False
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    process = attempt.start()
    while process.poll() is None or _KEYS & signal.sigpending():
        received = signal.sigwaitinfo(awaited)
        if received.si_signo in _KEYS and received.si_code == _SENT_BY_KERNEL:
            interrupted = True
        elif received.si_signo != signal.SIGCHLD:
            process.send_signal(received.si_signo)
    return process.returncode, interrupted


def _take_back(attempt: "CommandStep", workspace: "WorkspaceHandle") -> None:
    """Reverts the failed command's step. It reports on stderr, since stdout belongs to the command."""
    from pgfs.api.runs.run_command import take_back
    from pgfs.cli import effects
    from pgfs.model.edits import EditConflictError

    try:
        edit = take_back(workspace, attempt, effects.show_inverses)
    except EditConflictError as error:
        for conflict in error.edit.conflicts:
            output.note(f"{conflict.kind}  {conflict.path[1:]}  {conflict.reason}")
        way = "--stop-programs" if all(conflict.kind == "open" for conflict in error.edit.conflicts) else "--ours"
        again = place().command("revert", "--step", error.edit.steps[0], way)
        raise PgfsError(f"The command failed, and its changes could not be reverted. {error.cause}", again) from None
    if edit:
        paths = output.count(len(edit.changes), "path")
        output.note(f"The command failed, so step {edit.steps[0]} was taken back, which changed {paths}.")
        for warning in edit.warnings:
            output.note(f"warning: {warning}")
        for path in edit.repositories_left:
            output.note(f"{path[1:]} was left alone.")
        effects.note_standing(edit.effects, place().command)
