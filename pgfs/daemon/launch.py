"""Starts a mount's first daemon."""

import os
import subprocess
from collections.abc import Callable
from typing import Any

import msgspec

from pgfs.config import Limits
from pgfs.daemon import logs, registry, subprocesses
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError
from pgfs.store import local_files

_MODULE = "pgfs.daemon.mount_process"


class MountSettings(msgspec.Struct, frozen=True):
    """What each daemon of a mount is started with. A newer release's daemon must be able to read it."""

    record: registry.Record
    server: subprocesses.Server
    limits: Limits
    is_foreground: bool = False
    hash_seed: int = msgspec.field(default_factory=lambda: int.from_bytes(os.urandom(4)) or 1)
    """A name's position in a listing is its hash, so all daemons of the mount must hash alike."""


def order_for(settings: MountSettings) -> dict[str, Any]:
    """What the holder needs to start a daemon."""
    return {
        "command": subprocesses.command(_MODULE, str(settings.record.path)),
        "environment": subprocesses.environment() | {"PYTHONHASHSEED": str(settings.hash_seed)},
        "settings": msgspec.json.encode(settings).decode(),
        "ending": str(settings.record.ending),
    }


def in_background(settings: MountSettings) -> int:
    """Returns the daemon's pid once the mount is usable."""
    record, order = settings.record, order_for(settings)
    local_files.rotate_log(record.log)
    with record.log.open("ab") as log:
        line = subprocess.run(
            order["command"], input=order["settings"].encode(), stdout=subprocess.PIPE, stderr=log,
            cwd="/", env=order["environment"], start_new_session=True,
        ).stdout  # fmt: skip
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
        DescriptorHolder(order_for(msgspec.structs.replace(settings, is_foreground=True))),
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
