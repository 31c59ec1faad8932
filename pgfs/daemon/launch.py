"""Starts a mount's first daemon."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from pgfs.config import Limits
from pgfs.daemon import logs, registry, subprocesses
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError
from pgfs.store import local_files

_MODULE = "pgfs.daemon.mount_process"


def _new_seed() -> int:
    return int.from_bytes(os.urandom(4)) or 1


class MountSettings(msgspec.Struct, frozen=True):
    """What each daemon of a mount is started with. A newer release's daemon must be able to read it."""

    record: registry.Record
    server: subprocesses.Server
    limits: Limits
    is_foreground: bool = False
    hash_seed: int = msgspec.field(default_factory=_new_seed)
    """A name's position in a listing is its hash, so all daemons of the mount must hash alike."""


def _environment(hash_seed: int) -> dict[str, str]:
    return subprocesses.environment() | {"PYTHONHASHSEED": str(hash_seed)}


def order_for(settings: MountSettings) -> dict[str, Any]:
    """What the holder needs to start a daemon."""
    return {
        "command": subprocesses.command(_MODULE, str(settings.record.path)),
        "environment": _environment(settings.hash_seed),
        "settings": msgspec.json.encode(settings).decode(),
        "ending": str(settings.record.ending),
    }


class _Started(NamedTuple):
    """A daemon that is importing pgfs, or waiting for its settings."""

    process: "subprocess.Popen[bytes]"
    hash_seed: int


_early: ContextVar[list[_Started]] = ContextVar("early")


def _start(path: Path, hash_seed: int) -> _Started:
    process = subprocess.Popen(
        subprocesses.command(_MODULE, str(path)), stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        stderr=subprocess.PIPE, cwd="/", env=_environment(hash_seed), start_new_session=True,
    )  # fmt: skip
    return _Started(process, hash_seed)


@contextlib.contextmanager
def early(path: Path) -> Iterator[None]:
    """Starts the daemon of a mount that the block will probably make, since its imports are most of a mount's time."""
    started = [_start(path, _new_seed())]
    token = _early.set(started)
    try:
        yield
    finally:
        _early.reset(token)
        for unused, _ in started:
            with unused:
                unused.kill()


def in_background(settings: MountSettings) -> int:
    """Returns the daemon's pid once the mount is usable."""
    record = settings.record
    process, seed = waiting.pop() if (waiting := _early.get(None)) else _start(record.path, settings.hash_seed)
    local_files.rotate_log(record.log)
    with process:
        try:
            line, complaints = process.communicate(msgspec.json.encode(replace(settings, hash_seed=seed)))
        finally:
            process.kill()  # only its child becomes the daemon
    with record.log.open("ab") as log:
        log.write(complaints)
    if not line:
        last = logs.last_message(record.log.read_text(errors="replace"))
        raise PgfsError(f"The daemon ended before it had mounted: {last}.", f"read {record.log}")
    return protocol.decode_reply(line, int)


def in_foreground(settings: MountSettings, ready: Callable[[], None]) -> None:
    """Makes this process the mount's holder, which passes signals on to the daemon.

    Returns when the mount has ended.
    """
    from pgfs.daemon.takeover.holder_process import DescriptorHolder

    holder, (reading, writing) = (
        DescriptorHolder(order_for(replace(settings, is_foreground=True))),
        os.pipe(),
    )
    with open(reading, "rb") as replies:
        with open(writing, "wb"):
            holder.start(writing)

        def await_mount() -> None:
            if not (line := replies.readline()):
                raise PgfsError("The daemon ended before it had mounted.", "its log is above")
            protocol.decode_reply(line, int)
            ready()

        try:
            reason = holder.run(await_mount)
        finally:
            holder.await_daemon()
    if reason:
        raise PgfsError(f"The mount at {settings.record.path} has ended. {reason}", "its log is above; mount it again")
