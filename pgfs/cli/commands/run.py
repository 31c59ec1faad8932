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
    from pgfs.api.steps.attempts import Attempt

_OWN_FAILURE = 125
_SENT_BY_KERNEL = 0x80
_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


class _Wrapper(Command):
    """The usual exit statuses belong to the command that it runs."""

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
@click.option("--branch", type=values.BRANCH, metavar="NAME", help="Show CMD this branch at the path of this mount.")
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Log CMD's changes under this name.")
@click.option("--rollback-on-failure", is_flag=True, help="If CMD fails, take back its own work.")
@click.option("--inverse", metavar="CMD", help="A shell command that undoes what CMD does outside the tree.")
@click.option("--sandbox", is_flag=True, help="Keep all that CMD writes outside the tree in the branch, too.")
@click.option("--no-network", is_flag=True, help="In the sandbox, leave CMD only a loopback of its own.")
@click.option("--service", is_flag=True, help="Leave CMD running in the sandbox, and start it again after a rollback.")
@click.option(
    "--credentials",
    multiple=True,
    metavar="NAME",
    help="Let a hidden store into the sandbox, such as ssh-agent, gh, npm or aws. May be repeated.",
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
    credentials: tuple[str, ...],
) -> int:
    """Run a command as one step, which can be taken back alone.

    With --branch it sees that branch at this mount's own path, so absolute paths, as in a venv,
    do not lead back to the original. The branch need not be mounted.

    With --sandbox the host is never changed, and a rollback also takes back what CMD installed,
    wrote to /tmp or to your home, and left running. Credentials such as ~/.ssh are hidden there.

    The exit status is CMD's; 125 if pgfs refused or failed, 126 if CMD cannot be run, 127 if it
    is not found.

    Examples:
        pgfs run --rollback-on-failure -- npm update
        pgfs run --branch try-1 --sandbox -- make test
    """
    from pgfs.api.runs import run_command
    from pgfs.api.steps import attempts, run_namespace
    from pgfs.sandbox import plain_run

    plain_run.restore_locale()
    exit_on_signals()
    workspace = open_workspace()
    boxing = run_command.sandboxing(sandbox, not no_network, service, rollback_on_failure, credentials)
    caller = run_command.runner(workspace, actor, inverse, boxing)
    with run_namespace.staged(workspace, branch, None, boxing) as stage:
        workspace.connection.close()  # its thread would take signals, and a run can last for days
        with attempts.Attempt(stage, caller, command, notify=output.note) as attempt:
            attempt.note_inverse(inverse)
            if boxing:
                from pgfs.cli import sandbox_terminal

                returncode, interrupted = sandbox_terminal.attend(attempt, service)
            else:
                returncode, interrupted = _attend(attempt)
        if returncode and rollback_on_failure:
            _take_back(attempt, workspace)
    if interrupted and returncode == -signal.SIGINT:
        # A shell leaves its loop at Ctrl-C only if its child died of it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
    return attempts.shell_status(returncode)


def _attend(attempt: "Attempt") -> tuple[int, bool]:
    """Also returns whether a key sent a signal. The terminal sends those to the command itself."""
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


def _take_back(attempt: "Attempt", workspace: "WorkspaceHandle") -> None:
    from pgfs.api.runs.run_command import take_back

    """stdout is the command's."""
    from pgfs.cli import effects
    from pgfs.model.edits import EditConflictError

    try:
        edit = take_back(workspace, attempt, effects.show_inverses)
    except EditConflictError as error:
        for conflict in error.edit.conflicts:
            output.note(f"{conflict.kind}  {conflict.path[1:]}  {conflict.reason}")
        way = "--stop-programs" if all(conflict.kind == "open" for conflict in error.edit.conflicts) else "--ours"
        again = place().command("revert", "--step", error.edit.steps[0], way)
        raise PgfsError(f"The command failed, and its work stays. {error.cause}", again) from None
    if edit:
        paths = output.count(len(edit.changes), "path")
        output.note(f"The command failed, so step {edit.steps[0]} was taken back, which changed {paths}.")
        for warning in edit.warnings:
            output.note(f"warning: {warning}")
        for path in edit.repositories_left:
            output.note(f"{path[1:]} was left alone.")
        effects.note_standing(edit.effects, place().command)
