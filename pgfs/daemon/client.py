"""Reaches a mount's daemon. Kept light: `savepoint` and `rollback` import little else."""

import os
import shlex
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from pgfs.daemon import protocol
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UnavailableError

T = TypeVar("T")

_DESCRIBE_SECONDS = 10


class Unresponsive(UnavailableError):
    def __init__(self, record: Record, pid: int) -> None:
        hint = f"{shlex.join(['pgfs', 'unmount', '--force', str(record.path)])} ends it, and loses no write"
        super().__init__(f"The daemon of {record.path} (pid {pid}) does not answer.", hint)
        self.pid = pid


@contextmanager
def socket_path(record: Record) -> Iterator[str]:
    """Short enough for a socket however long PGFS_HOME is."""
    directory = os.open(record.directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/control.sock"
    finally:
        os.close(directory)


class Daemon:
    def __init__(self, record: Record, description: protocol.Description) -> None:
        self.record = record
        self.description = description

    @classmethod
    def reach(cls, record: Record) -> "Daemon | None":
        """None if it is not running."""
        line = _exchange(record, protocol.Describe(), _DESCRIBE_SECONDS)
        return (
            cls(record, msgspec.json.decode(protocol.decode_reply(line), type=protocol.Description)) if line else None
        )

    def ask(self, request: protocol.Request, answer: type[T]) -> T:
        line = _exchange(self.record, request, None)  # the daemon bounds its own waits
        if not line:
            raise PgfsError(f"The daemon of {self.record.path} ended before it answered.", "pgfs status")
        return msgspec.json.decode(protocol.decode_reply(line), type=answer)


def _exchange(record: Record, request: protocol.Request, seconds: float | None) -> bytes:
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_path(record) as path:
            connection.connect(path)
            pid, _, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            connection.settimeout(seconds)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as replies:
                line = replies.readline()
            return line if line.endswith(b"\n") else b""
    except (FileNotFoundError, ConnectionError):
        return b""
    except TimeoutError:
        raise Unresponsive(record, pid) from None
