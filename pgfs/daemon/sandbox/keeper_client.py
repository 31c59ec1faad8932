"""Starts a keeper, asks it, and hears of the processes that end."""

import array
import contextlib
import errno
import marshal
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import trio

from pgfs import processes
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import PgfsError
from pgfs.processes import Birth
from pgfs.sandbox import command, messages

TETHER = "tether"
"""Its name with the holder."""

_POLL_SECONDS = 0.005


class KeeperError(PgfsError):
    def __init__(self, number: int | None, subject: str | None) -> None:
        self.number, self.subject = number or errno.EIO, subject
        about = f" ({subject})" if subject else ""
        hint = "pgfs doctor"
        if number == errno.ENOTDIR and subject:
            hint = "the layer has something else where a directory must be: roll back to before that"
        super().__init__(f"Cannot set up the sandbox: {os.strerror(self.number)}{about}.", hint)


class KeeperClient:
    def __init__(self, holder: HolderClient, on_empty: Callable[[], None]) -> None:
        self._holder, self._on_empty = holder, on_empty
        self._process: trio.Process | None = None
        self._tether: socket.socket | None = None
        self._replies, self._awaited = trio.open_memory_channel[Any](1)
        self._turn = trio.Lock()
        self._codes: dict[int, int] = {}
        self._news = trio.Event()
        self.is_open = True
        self.birth: Birth = (0, 0)
        """Of the sandbox's first process, as the host knows it."""

    @property
    def pid(self) -> int:
        return self.birth[1]

    async def spawn(self) -> None:
        """Until it is started, it only waits, and holds nothing."""
        self._socket, theirs = trio.socket.socketpair()
        with theirs:
            self._process = await trio.lowlevel.open_process(
                command("keeper"),
                stdin=theirs.fileno(), stdout=subprocess.DEVNULL, cwd="/", env={"LC_ALL": "C.UTF-8"},
            )  # fmt: skip

    def has_died(self) -> bool:
        return not self._process or self._process.poll() is not None

    async def start(self, plan: dict[str, object], nursery: trio.Nursery) -> None:
        """It waits for one more request before it builds the sandbox."""
        nursery.start_soon(self.listen)
        self._tether, theirs = socket.socketpair()
        self._holder.keep(TETHER, self._tether.fileno())
        with theirs:
            pid = await self.ask("plan", plan, descriptors=[theirs.fileno()])
        self.birth = processes.birth_of(pid) or (0, pid)

    def resume(self, birth: Birth) -> None:
        """In place of spawn() and start(), for the keeper that the last daemon left. Start listen() next."""
        self.birth, self._tether = birth, socket.socket(fileno=os.dup(self._holder.inherited[TETHER]))
        self._socket, theirs = trio.socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # then listen() finds it closed
            socket.send_fds(self._tether, [messages.packed("link")], [theirs.fileno()])

    async def ask(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        message, extras = (
            messages.packed(*request),
            [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))],
        )
        try:
            async with self._turn:
                sent = await self._socket.sendmsg([message], extras * bool(descriptors))
                while sent < len(message):
                    sent += await self._socket.send(message[sent:])
                kind, *values = await self._awaited.receive()
        except (OSError, trio.EndOfChannel, trio.ClosedResourceError):
            raise PgfsError("The sandbox has ended.", "the mount's log may say why; pgfs status names it") from None
        if kind == "failed":
            raise KeeperError(*values)
        return values[0]

    async def ended(self, pid: int) -> int:
        """The return code of a child of the keeper."""
        while pid not in self._codes and self.is_open:
            await self._news.wait()
        return self._codes.pop(pid, -9)

    async def close(self) -> None:
        """Returns when all its processes are gone."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._tether:
            self._tether.shutdown(socket.SHUT_RDWR)  # for the holder's copy too
            self._tether.close()
            self._tether = None
            self._holder.drop(TETHER)
        if self._process:
            await self._process.wait()
        while processes.is_alive(self.birth):
            await trio.sleep(_POLL_SECONDS)

    async def listen(self) -> None:
        received = b""
        with self._socket, self._replies, contextlib.suppress(OSError):
            while more := await self._socket.recv(1 << 16):
                received += more
                while len(received) >= (
                    end := messages.HEADER_BYTES + int.from_bytes(received[: messages.HEADER_BYTES])
                ):
                    message, received = marshal.loads(received[messages.HEADER_BYTES : end]), received[end:]
                    await self._hear(message)
        self.is_open = False
        self._news.set()
        self._on_empty()

    async def _hear(self, message: Any) -> None:
        if message[0] == "ended":
            self._codes = dict(list(self._codes.items())[-messages.REMEMBERED_ENDS :]) | {message[1]: message[2]}
            self._news.set()
            self._news = trio.Event()
        elif message[0] == "empty":
            self._on_empty()
        else:
            await self._replies.send(message)
