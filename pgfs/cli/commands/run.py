import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from pgfs.cli.options import open_workspace, place_options
from pgfs.errors import PgfsError

if TYPE_CHECKING:
    from pgfs.api.running import Stage

_OWN_FAILURE = 125
_SENT_BY_KERNEL = 0x80
_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


class _Wrapper(click.Command):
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
@click.argument("command", metavar="-- CMD [ARGUMENT...]", nargs=-1, required=True)
@click.option("--branch", metavar="NAME", help="Show CMD this branch at the path of this mount.")
@click.option("--actor", metavar="NAME", help="Log CMD's changes under this name.")
@place_options
def run(command: tuple[str, ...], branch: str | None, actor: str | None) -> int:
    """Run a command on a branch, at this mount's own path.

    So absolute paths, as in a venv, lead to the branch and not back to the original. The branch
    need not be mounted. Other programs see no change.

    The exit status is CMD's; 125 if pgfs failed, 126 if CMD cannot be run, 127 if it is not found.
    """
    from pgfs.api import running

    running.restore_locale()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that a private mount is removed
    workspace = open_workspace()
    with running.staged(workspace, branch, actor) as stage:
        workspace.connection.close()  # its thread would take signals, and a run can last for days
        returncode, interrupted = _supervise(stage, command)
    if interrupted and returncode == -signal.SIGINT:
        # A shell leaves its loop at Ctrl-C only if its child died of it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
    return running.shell_status(returncode)


def _supervise(stage: "Stage", command: Sequence[str]) -> tuple[int, bool]:
    """Also returns whether a key sent a signal. The terminal sends those to the command itself."""
    awaited, interrupted = {*_PASSED_ON, signal.SIGCHLD}, False
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    process = stage.start(command)
    while process.poll() is None or _KEYS & signal.sigpending():
        received = signal.sigwaitinfo(awaited)
        if received.si_signo in _KEYS and received.si_code == _SENT_BY_KERNEL:
            interrupted = True
        elif received.si_signo != signal.SIGCHLD:
            process.send_signal(received.si_signo)
    return process.returncode, interrupted
