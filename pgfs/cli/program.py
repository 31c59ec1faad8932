"""Runs one command in this process, and reports its failure."""

import contextlib
import gc
import os
import re
import sys
from typing import NoReturn

from pgfs.cli import COMPLETING, STARTUP_VARIABLES, disk_warning, group, output
from pgfs.errors import PgfsError, UsageError, of_system
from pgfs.model.dsn import SECRETS, Dsn
from pgfs.model.sandboxes import INSIDE

_PIPE_CLOSED = 141
_LOOKS_LIKE_DSN = re.compile(r"(-\w|--[\w-]+=)?(postgres(ql)?://|(\w+\s*=.*\s)?password\s*=)", re.DOTALL)
_DSN_HANDOVER = "PGFS_DSN_ARGUMENT"


def main(absent_server: str | None = None) -> NoReturn:
    """`absent_server` is the address of a command server to start, for the commands that follow this one."""
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    status = run(sys.argv[1:])
    if absent_server and INSIDE not in os.environ:
        from pgfs.api import command_server

        with contextlib.suppress(PgfsError, OSError):  # commands work without it
            command_server.start(absent_server, STARTUP_VARIABLES)
    os._exit(status)  # tearing the interpreter down would take a tenth of the time


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    gc.enable()
    try:
        if request := os.environ.get(COMPLETING):
            group.complete(request)
            os._exit(0)
        if directory := os.environ.get(INSIDE):
            from pgfs.cli.sandbox_relay import relay

            os._exit(relay(directory, arguments))
        arguments = _without_visible_password(arguments)
        status = group.run(arguments)
        sys.stdout.flush()
        disk_warning.warn_after(arguments)
        return status
    except PgfsError as error:
        output.failure(error.cause, error.hint)
        return error.exit_status
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except (BrokenPipeError, output.ClosedPipe):
        return _PIPE_CLOSED
    except OSError as error:
        failure = of_system(error)
        output.failure(failure.cause, failure.hint)
        return 1
    except Exception as error:
        if os.environ.get("PGFS_DEBUG"):
            raise
        output.failure(f"pgfs has a bug: {error!r}.", "run the command again with PGFS_DEBUG=1, and report its output")
        return 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()


def _without_visible_password(arguments: list[str]) -> list[str]:
    """Anyone can list a process's arguments. If --dsn holds a password, start again with it out of sight."""
    handed_over = os.environ.pop(_DSN_HANDOVER, None)
    for index, argument in enumerate(arguments):
        if argument == "--":
            break
        prefix = "--dsn=" if argument.startswith("--dsn=") else ""
        if not prefix and arguments[index - 1 : index] != ["--dsn"]:
            is_text = (
                arguments[index - 1 : index] in (["-m"], ["--message"], ["--meta"], ["--inverse"])
                or "grep" in arguments[:index]
            )
            if _LOOKS_LIKE_DSN.match(argument) and not is_text:
                raise UsageError(f"Argument {index + 1} looks like a DSN.", "give it after --dsn, or in PGFS_DSN")
        else:
            text = argument.removeprefix(prefix)
            if handed_over and text == str(Dsn.parse(handed_over)):
                return [*arguments[:index], prefix + handed_over, *arguments[index + 1 :]]
            if not handed_over and SECRETS & (dsn := Dsn.parse(text)).settings.keys():
                start = sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
                masked = [*start, *arguments[:index], prefix + str(dsn), *arguments[index + 1 :]]
                os.execve(sys.executable, masked, os.environ | {_DSN_HANDOVER: text})
    return arguments
