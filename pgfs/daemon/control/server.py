"""Listens on a mount's control socket, and reads and validates each request."""

import contextlib
import errno
import fcntl
import logging
import os
import re
import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
import trio

from pgfs.agents.sessions import LONGEST_ACTOR
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import PID_LOCK, socket_path
from pgfs.daemon.registry import Record
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import PgfsError, UsageError
from pgfs.history.attachments import Stored
from pgfs.model.operations import Caller
from pgfs.util import loose_json
from pgfs.util.decoding import UNREADABLE

log = logging.getLogger(__name__)

_LONGEST_NAME = LONGEST_ACTOR * len(r"\xff")
_KEYS = re.compile(r"[0-9a-f ]{0,4096}")
_decode = msgspec.json.Decoder(protocol.Request).decode


INNER_SOCKET = "sandbox socket"
"""The name under which the holder keeps the sandbox's control socket."""

_REQUEST_SECONDS, _PULSE_SECONDS = 10, 1
_CROWDED_SECONDS = 0.1
_CROWDED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class Client:
    """One connection to the control socket. `is_confined` means that it comes from inside a sandbox."""

    def __init__(self, stream: trio.SocketStream, is_confined: bool) -> None:
        self._stream, self.is_confined = stream, is_confined
        self._received = bytearray()
        self.pid, self.uid, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self.request_size = 0
        self._sending = trio.Lock()

    async def request(self) -> protocol.Request:
        searched = 0
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(_REQUEST_SECONDS):
            while self._received.find(b"\n", searched) < 0 and len(self._received) <= protocol.MAX_REQUEST_BYTES:
                searched = len(self._received)
                if not await self._receive_more():
                    break
        line, _, self._received = self._received.partition(b"\n")
        self.request_size = len(line)
        return decode(line)

    async def receive(self, size: int) -> bytes:
        """Reads the bytes that follow the request's line."""
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(_REQUEST_SECONDS):
            while len(self._received) < size and await self._receive_more():
                pass
        if len(self._received) != size:
            raise UsageError("The event is not as long as its request says.", "pgfs hooks status")
        return bytes(self._received)

    async def descriptors(self) -> list[int]:
        """Asks the client for its descriptors, which are at least its three standard streams."""
        await self.notify("")
        with trio.move_on_after(_REQUEST_SECONDS), contextlib.suppress(OSError):
            _, extras, _, _ = await self._stream.socket.recvmsg(1, socket.CMSG_SPACE(16), socket.MSG_CMSG_CLOEXEC)
            found = [
                number for _, kind, data in extras if kind == socket.SCM_RIGHTS for number in memoryview(data).cast("i")
            ]
            if len(found) >= 3:
                return found
            for descriptor in found:
                os.close(descriptor)
        raise ConnectionError

    async def more(self) -> bytes:
        """The next bytes from the client, or none once it has left."""
        with contextlib.suppress(trio.BrokenResourceError):
            return bytes(await self._stream.receive_some())
        return b""

    async def notify(self, text: str, holds: bool = False) -> None:
        """Sends a notice, which is only a keep-alive if its text is empty.

        Raises ConnectionError if the client has left.
        """
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(_REQUEST_SECONDS):
            async with self._sending:
                return await self._stream.send_all(protocol.encode_notice(text, holds))
        raise ConnectionError

    async def show_life(self) -> None:
        """Sends a keep-alive every second, until it is cancelled."""
        with contextlib.suppress(ConnectionError):
            while True:
                await trio.sleep(_PULSE_SECONDS)
                with trio.CancelScope(shield=True):
                    await self.notify("")

    async def _receive_more(self) -> bool:
        received = await self._stream.receive_some()
        self._received += received
        return bool(received)

    async def send(self, reply: bytes) -> None:
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(_REQUEST_SECONDS):
            await self._stream.send_all(reply)

    async def shows_life(self, seconds: float) -> bool:
        """Whether the client sends a keep-alive in time."""
        with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(seconds):
            return bool(await self._stream.receive_some())
        return False


Answer = Callable[[protocol.Request, Client], Awaitable[object]]


class ControlSocket:
    """The holder keeps the socket open, so clients that connect during a takeover wait instead of failing."""

    def __init__(self, record: Record, holder: HolderClient, inside: Path | None = None) -> None:
        """With `inside`, it is a sandbox's socket, in that directory."""
        self._record, self._directory, self._is_confined = record, inside or record.directory, inside is not None
        if inside is None:
            with contextlib.suppress(OSError):  # it only serves to find a daemon that is stuck
                (self._directory / PID_LOCK).unlink(missing_ok=True)  # the last daemon may still be leaving
                fcntl.lockf(os.open(self._directory / PID_LOCK, os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        name = INNER_SOCKET if inside else "control socket"
        if name in holder.inherited:
            listener = socket.socket(fileno=os.dup(holder.inherited[name]))
        else:
            listener = socket.socket(socket.AF_UNIX)
            with socket_path(self._directory) as path:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                listener.bind(path)
                os.chmod(path, 0o600)
            holder.keep(name, listener.fileno())
        listener.listen(128)  # after a takeover, this also makes SO_PEERCRED give clients this pid
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))

    async def serve(self, answer: Answer) -> None:
        """Returns after close(), when the requests under way are answered."""
        async with trio.open_nursery() as nursery:
            with contextlib.suppress(trio.ClosedResourceError):
                while True:
                    nursery.start_soon(self._converse, await self._accept(), answer)

    async def close(self) -> None:
        (self._directory / "control.sock").unlink(missing_ok=True)
        await self._listener.aclose()

    async def _accept(self) -> trio.SocketStream:
        """If the daemon is out of descriptors, the next client waits until another has left."""
        while True:
            try:
                return await self._listener.accept()
            except OSError as error:
                if error.errno not in _CROWDED:
                    raise
            await trio.sleep(_CROWDED_SECONDS)

    async def _converse(self, stream: trio.SocketStream, answer: Answer) -> None:
        async with stream:
            client = Client(stream, self._is_confined)
            if client.uid not in (0, os.geteuid()):
                return
            try:
                reply = protocol.encode_result(await answer(await client.request(), client))
            except PgfsError as error:
                reply = protocol.encode_failure(error)
            except ConnectionError:
                return
            except Exception as error:
                log.exception("a command failed")
                reply = protocol.encode_failure(PgfsError(f"The daemon failed: {error!r}.", f"read {self._record.log}"))
            await client.send(reply)


def decode(line: bytes | bytearray) -> protocol.Request:
    if len(line) > protocol.MAX_REQUEST_BYTES:
        raise UsageError(f"A request to a mount may have at most {protocol.MAX_REQUEST_BYTES >> 20} MiB.", "send less")
    try:
        request: protocol.Request = _decode(line)
        _check(request)
    except (*UNREADABLE, ValueError) as error:
        raise UsageError(f"The mount cannot read the request: {error}.", protocol.AFTER_UPGRADE) from None
    return request


def _check(request: protocol.Request) -> None:
    """Refuses values that the database would refuse. There they would block all the writes queued behind them."""
    caller = request.recipe.caller if isinstance(request, protocol.Launch) else getattr(request, "caller", None)
    if caller and not _is_storable(caller):
        raise ValueError("its caller has an impossible name, pid or step")
    if isinstance(request, protocol.Begin):
        loose_json.parse(request.arguments)
    elif isinstance(request, protocol.Hook):
        if 0 in bytes.fromhex(request.top) + bytes.fromhex(request.root) or not _KEYS.fullmatch(request.asked):
            raise ValueError("it names an impossible mount")
    elif isinstance(request, protocol.Save):
        msgspec.json.decode(request.extras.metadata, type=dict)
        for attachment in msgspec.json.decode(request.extras.attachments, type=list[Stored]):
            bytes.fromhex("".join(attachment.chunks))


def _is_storable(caller: Caller) -> bool:
    names = (caller.actor or "", caller.process or "")
    return (
        all(len(name.encode()) <= _LONGEST_NAME and "\0" not in name for name in names)
        and 0 <= (caller.pid or 0) < 2**31
        and 0 <= (caller.step or 0) < 2**63
    )
