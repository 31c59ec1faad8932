"""The daemon's end of its socket to a sandbox's keeper."""

import array
import contextlib
import errno
import marshal
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, Self

import trio

from pgfs import processes
from pgfs.daemon.takeover.holder import HolderClient
from pgfs.errors import PgfsError
from pgfs.processes import Birth
from pgfs.sandbox import command, messages

TETHER = "tether"
"""The name under which the holder keeps the tether: a second socket, whose closing ends the keeper."""

_POLL_SECONDS = 0.005


class KeeperError(PgfsError):
    def __init__(self, number: int | None, subject: str | None) -> None:
        self.number, self.subject = number or errno.EIO, subject
        about = f" ({subject})" if subject else ""
        hint = "pgfs doctor"
        if number == errno.ENOTDIR and subject:
            hint = "the sandbox's layer has a file or link where a directory must be: roll back to before it was made"
        super().__init__(f"Cannot set up the sandbox: {os.strerror(self.number)}{about}.", hint)


class KeeperClient:
    """Made by spawn() or resume(). `on_empty` is called whenever the sandbox may have lost its last process."""

    def __init__(
        self,
        holder: HolderClient,
        on_empty: Callable[[], None],
        link: trio.socket.SocketType,
        process: trio.Process | None = None,
        tether: socket.socket | None = None,
        birth: Birth = (0, 0),
    ) -> None:
        self._holder, self._on_empty = holder, on_empty
        self._socket, self._process, self._tether = link, process, tether
        self._replies, self._awaited = trio.open_memory_channel[Any](1)
        self._turn = trio.Lock()
        self._codes: dict[int, int] = {}
        self._news = trio.Event()
        self.is_open = True
        self.birth = birth
        """Of the sandbox's first process, with its pid on the host."""

    @classmethod
    async def spawn(cls, holder: HolderClient, on_empty: Callable[[], None]) -> Self:
        """Starts a keeper process, which only waits until start() is called."""
        link, theirs = trio.socket.socketpair()
        with theirs:
            process = await trio.lowlevel.open_process(
                command("keeper"),
                stdin=theirs.fileno(), stdout=subprocess.DEVNULL, cwd="/", env={"LC_ALL": "C.UTF-8"},
            )  # fmt: skip
        return cls(holder, on_empty, link, process)

    @classmethod
    def resume(cls, holder: HolderClient, on_empty: Callable[[], None], birth: Birth) -> Self:
        """Connects to the keeper that the last daemon left. Start listen() next, in place of start()."""
        tether = socket.socket(fileno=os.dup(holder.inherited[TETHER]))
        link, theirs = trio.socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # then listen() finds the link closed
            socket.send_fds(tether, [messages.packed("link")], [theirs.fileno()])
        return cls(holder, on_empty, link, tether=tether, birth=birth)

    @property
    def pid(self) -> int:
        return self.birth[1]

    def has_died(self) -> bool:
        return not self._process or self._process.poll() is not None

    async def start(self, plan: dict[str, object], nursery: trio.Nursery) -> None:
        """Sends the plan. The keeper then waits for one more request before it builds the sandbox."""
        nursery.start_soon(self.listen)
        self._tether, theirs = socket.socketpair()
        self._holder.keep(TETHER, self._tether.fileno())
        with theirs:
            pid = await self.ask("plan", plan, descriptors=[theirs.fileno()])
        self.birth = processes.birth_of(pid) or (0, pid)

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
        """Waits for a child of the keeper to end, and gives its return code."""
        while pid not in self._codes and self.is_open:
            await self._news.wait()
        return self._codes.pop(pid, -9)

    async def close(self) -> None:
        """Ends the keeper, and returns when all the sandbox's processes are gone."""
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
