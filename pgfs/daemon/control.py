"""Serves a mount's control socket."""

import contextlib
import logging
import os
import socket
import struct
from collections.abc import Awaitable, Callable

import msgspec
import trio

from pgfs.daemon import protocol
from pgfs.daemon.client import socket_path
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UsageError

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 10
_decode = msgspec.json.Decoder(protocol.Request).decode


class Client:
    """For the request that takes more than one answer."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream

    async def send(self, reply: bytes) -> None:
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(_REQUEST_SECONDS):
            await self._stream.send_all(reply)

    async def shows_life(self, seconds: float) -> bool:
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(seconds):
            return bool(await self._stream.receive_some())
        return False


Answer = Callable[[protocol.Request, Client], Awaitable[object]]


class ControlSocket:
    def __init__(self, record: Record) -> None:
        self._record = record
        listener = socket.socket(socket.AF_UNIX)
        with socket_path(record) as path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            os.chmod(path, 0o600)
        listener.listen(128)
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))

    async def serve(self, answer: Answer) -> None:
        """Returns after close(), when the requests under way are answered."""
        async with trio.open_nursery() as nursery:
            with contextlib.suppress(trio.ClosedResourceError):
                while True:
                    nursery.start_soon(self._converse, await self._listener.accept(), answer)

    async def close(self) -> None:
        (self._record.directory / "control.sock").unlink(missing_ok=True)
        await self._listener.aclose()

    async def _converse(self, stream: trio.SocketStream, answer: Answer) -> None:
        async with stream:
            _, uid, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid not in (0, os.geteuid()):
                return
            try:
                reply = protocol.encode_result(await answer(await _receive(stream), Client(stream)))
            except PgfsError as error:
                reply = protocol.encode_failure(error)
            except Exception as error:
                log.exception("a command failed")
                reply = protocol.encode_failure(PgfsError(f"The daemon failed: {error!r}.", f"read {self._record.log}"))
            await Client(stream).send(reply)


async def _receive(stream: trio.SocketStream) -> protocol.Request:
    line = bytearray()
    with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(_REQUEST_SECONDS):
        while not line.endswith(b"\n") and len(line) <= protocol.MAX_REQUEST_BYTES:
            if not (received := await stream.receive_some()):
                break
            line += received
    try:
        request: protocol.Request = _decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(
            f"The mount cannot read the request: {error}.", "if pgfs was upgraded, unmount and mount again"
        ) from None
    return request
