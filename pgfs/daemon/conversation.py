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

    def tell(self, byte: int) -> None:
        with suppress(OSError):
            self.connection.send(bytes([byte]))

    def _line(self) -> bytes:
        while not self.has_answer:
            more = b""
            with suppress(ConnectionError):
                more = self.connection.recv(1 << 16)
            if not more:
                raise PgfsError("The mount's daemon has ended, and its sandbox with it.", "pgfs status")
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        return line
