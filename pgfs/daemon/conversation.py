"""A request that hands descriptors to a daemon, and may go on after its first answer."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from pgfs.daemon import protocol
from pgfs.daemon.client import socket_path
from pgfs.errors import PgfsError

T = TypeVar("T")


class DaemonEnded(PgfsError):
    pass


class Conversation:
    def __init__(self, directory: str, request: protocol.Request, descriptors: Sequence[int]) -> None:
        self.connection, self._received = socket.socket(socket.AF_UNIX), b""
        try:
            with socket_path(directory) as path:
                self.connection.connect(path)
            self.connection.sendall(msgspec.json.encode(request) + b"\n")
            if not (line := self._line()).startswith(protocol.NOTICE):
                protocol.decode_reply(line, object)
            socket.send_fds(self.connection, [b"."], descriptors)
        except BaseException as error:
            self.connection.close()
            if isinstance(error, OSError):
                raise PgfsError(f"Cannot reach the mount's daemon: {error.strerror}.", "pgfs status") from None
            raise

    @property
    def has_answer(self) -> bool:
        return b"\n" in self._received

    def answer(self, kind: type[T]) -> T:
        return protocol.decode_reply(self._line(), kind)

    def tell(self, byte: int) -> bool:
        """False if the daemon is gone."""
        with suppress(OSError):
            return bool(self.connection.send(bytes([byte])))
        return False

    def listen(self) -> None:
        """Waits until the daemon says more."""
        more = b""
        with suppress(ConnectionError):
            more = self.connection.recv(1 << 16)
        if not more:
            raise DaemonEnded("The mount's daemon ended before it answered.", "pgfs status")
        self._received += more

    def _line(self) -> bytes:
        while not self.has_answer:
            self.listen()
        line, _, self._received = self._received.partition(b"\n")
        return line
