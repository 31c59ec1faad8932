"""The entry point of a mount's daemon.

It reads its MountSettings from stdin. The first daemon writes one reply to stdout, once it has mounted or has failed
to. The arguments are the mount point, which is only there for `ps`, and an Inheritance if a holder starts it. With
`--release` it only describes the installed pgfs, for an upgrade.

If the settings have arrived, it imports `lifecycle` last, while the holder starts and the database connects.
"""

# ruff: noqa: E402
import gc

gc.disable()  # imports make many objects and no garbage

import contextlib
import importlib
import logging
import os
import resource
import select
import sys
from typing import NoReturn

import msgspec
import trio

from pgfs import chdir
from pgfs.daemon import logs
from pgfs.daemon.control import protocol
from pgfs.daemon.launch import MountSettings
from pgfs.daemon.mount.connections import Connections
from pgfs.daemon.takeover.holder import HolderClient, Inheritance
from pgfs.errors import PgfsError

log = logging.getLogger("pgfs.daemon")


def _main() -> None:
    is_asked = sys.argv[1:] == ["--release"]
    if is_asked or not select.select([sys.stdin], [], [], 0)[0]:
        importlib.import_module("pgfs.daemon.mount.lifecycle")
    if is_asked:
        from pgfs.daemon.takeover import upgrade

        sys.stdout.buffer.write(msgspec.json.encode(upgrade.installed()))
        return
    if not (given := sys.stdin.buffer.read()):  # it was started early, by a command that has died since
        return
    settings = msgspec.json.decode(given, type=MountSettings)
    inheritance = msgspec.json.decode(sys.argv[2], type=Inheritance) if sys.argv[2:] else None
    if not inheritance:
        with settings.record.log.open("ab") as file:
            os.dup2(file.fileno(), 2)
        if os.fork():  # so that the daemon is not a child of the program that mounted
            os._exit(0)
    is_first = not (inheritance and inheritance.descriptors)

    def reply(line: bytes) -> None:
        if is_first:
            with contextlib.suppress(BrokenPipeError):
                os.write(1, line)
            os.dup2(2, 1)

    def give_up(error: PgfsError) -> NoReturn:
        reply(protocol.encode_failure(error))
        if not is_first:
            log.error("cannot take over: %s", error.cause)
        holder.dismiss("" if is_first else f"Its daemon ended, and the next could not take over. {error.cause}")
        os._exit(1)  # a dead mount stays in place, so that nothing is written beneath it and `status` can say why

    holder = HolderClient(settings, inheritance)
    try:
        logs.start(settings.record)
        if inheritance and not is_first:
            why = f"the last daemon {inheritance.death}" if inheritance.death else "pgfs has been upgraded"
            log.warning("taking over the mount, since %s", why)
        _prepare()
        connections = Connections(settings.server)
        if is_first and settings.record.writes:
            connections.open_ahead()
        holder.start_ahead()
        from pgfs.daemon.mount import lifecycle

        _tune_collector()
        trio.run(
            lifecycle.run, settings, holder, connections, lambda: reply(protocol.encode_result(os.getpid())), give_up
        )
    except PgfsError as error:
        give_up(error)
    except BaseException as error:
        cause = error
        while isinstance(cause, BaseExceptionGroup):  # each of trio's nurseries wraps it in one
            cause = cause.exceptions[0]
        log.critical("%s: %s", type(cause).__name__, cause, exc_info=error)
        os._exit(1)  # without waiting for any thread, so that the next daemon starts at once


def _prepare() -> None:
    chdir.leave_directory()
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    sys.setswitchinterval(0.001)


def _tune_collector() -> None:
    # The caches are large and hold no cycles, so scanning them often would only add pauses.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    gc.enable()


if __name__ == "__main__":
    _main()
