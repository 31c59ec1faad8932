"""Starts a mount's first daemon."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from pgfs.config import Limits
from pgfs.daemon import early_daemon, logs, registry
from pgfs.daemon.control import protocol
from pgfs.daemon.server_access import Server
from pgfs.errors import PgfsError
from pgfs.store import local_files


class MountSettings(msgspec.Struct, frozen=True):
    """What each daemon of a mount is started with. A newer release's daemon must be able to read it."""

    record: registry.Record
    server: Server
    limits: Limits
    is_foreground: bool = False
    hash_seed: int = msgspec.field(default_factory=early_daemon.new_seed)
    """A name's position in a listing is its hash, so all daemons of the mount must hash alike."""


def order_for(settings: MountSettings) -> dict[str, Any]:
    """What the holder needs to start a daemon."""
    return {
        "command": early_daemon.command(str(settings.record.path)),
        "environment": early_daemon.environment(settings.hash_seed),
        "settings": msgspec.json.encode(settings).decode(),
        "ending": str(settings.record.ending),
    }


def in_background(settings: MountSettings) -> int:
    """Returns the daemon's pid once the mount is usable."""
    record = settings.record
    process, seed = early_daemon.take(str(record.path))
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
