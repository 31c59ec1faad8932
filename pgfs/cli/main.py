"""The `pgfs` program."""

import gc
import os
import re
import sys
from typing import NoReturn

gc.disable()  # imports make many objects and no garbage
if "typing_extensions" not in sys.modules:
    # msgspec does as well without it, and importing it would take an eighth of a savepoint's time.
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    import msgspec  # noqa: F401

    del sys.modules["typing_extensions"]

from pgfs.cli import COMPLETING, disk_warning, fast_path, output  # noqa: E402
from pgfs.errors import PgfsError, UsageError, of_system  # noqa: E402
from pgfs.model.dsn import SECRETS, Dsn  # noqa: E402
from pgfs.model.sandboxes import INSIDE  # noqa: E402

_PIPE_CLOSED = 141
_LOOKS_LIKE_DSN = re.compile(r"(-\w|--[\w-]+=)?(postgres(ql)?://|(\w+\s*=.*\s)?password\s*=)", re.DOTALL)
_DSN_HANDOVER = "PGFS_DSN_ARGUMENT"


def main() -> NoReturn:
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        if request := os.environ.get(COMPLETING):
            from pgfs.cli.group import complete

            complete(request)
            os._exit(0)
        if directory := os.environ.get(INSIDE):
            from pgfs.cli.sandbox_relay import relay

            os._exit(relay(directory, sys.argv[1:]))
        arguments = _without_visible_password(sys.argv[1:])
        if command := fast_path.recognise(arguments):
            command()
            sys.stdout.flush()
            disk_warning.warn_after(arguments)
            os._exit(0)  # tearing the interpreter down would take a tenth of the time
        from pgfs.cli import group

        gc.set_threshold(20_000)
        gc.enable()
        status = group.run(arguments)
        sys.stdout.flush()
        disk_warning.warn_after(arguments)
    except PgfsError as error:
        output.failure(error.cause, error.hint)
        status = error.exit_status
    except KeyboardInterrupt:
        status = output.INTERRUPTED
    except (BrokenPipeError, output.ClosedPipe):
        os._exit(_PIPE_CLOSED)
    except OSError as error:
        failure = of_system(error)
        output.failure(failure.cause, failure.hint)
        os._exit(1)
    except Exception as error:
        if os.environ.get("PGFS_DEBUG"):
            raise
        output.failure(f"pgfs has a bug: {error!r}.", "run the command again with PGFS_DEBUG=1, and report its output")
        status = 1
    gc.freeze()  # or the exit would scan everything once more
    sys.exit(status)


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
