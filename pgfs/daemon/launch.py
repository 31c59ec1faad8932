"""Starts a mount's daemon in the background."""

import subprocess

import msgspec

from pgfs.config import Limits
from pgfs.daemon import logs, protocol, registry, settings
from pgfs.errors import PgfsError

_LOG_BYTES = 4 << 20


class Settings(msgspec.Struct, frozen=True):
    record: registry.Record
    server: settings.Server
    limits: Limits


def in_background(given: Settings) -> int:
    """Returns the daemon's pid, when the mount is usable."""
    record = given.record
    if record.log.exists() and record.log.stat().st_size > _LOG_BYTES:
        record.log.rename(record.log.with_suffix(".old"))
    with record.log.open("ab") as log:
        line = subprocess.run(
            settings.command("pgfs.daemon.mount_process", str(record.path)),
            input=msgspec.json.encode(given), stdout=subprocess.PIPE, stderr=log,
            cwd="/", env=settings.environment(), start_new_session=True,
        ).stdout  # fmt: skip
    if not line:
        last = logs.last_message(record.log.read_text(errors="replace"))
        raise PgfsError(f"The daemon ended before it had mounted: {last}.", f"read {record.log}")
    return protocol.decode_reply(line, int)
