"""Sends requests to a mount's daemon. Keep its imports light: `pgfs run` loads little else."""

import math
import os
import shlex
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

import msgspec

from pgfs.daemon.control import protocol
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UnavailableError

if TYPE_CHECKING:
    from pgfs.model.edits import Loan

T = TypeVar("T")

PID_LOCK = "daemon.lock"
"""The daemon locks this file. When it accepts no connection, the lock still gives its pid in the asker's namespace."""
_FLOCK = struct.Struct("hhqqi4x")
_DESCRIBE_SECONDS = 10
_ATTEMPTS = 5


class Unresponsive(UnavailableError):
    def __init__(self, record: Record, pid: int) -> None:
        hint = f"{shlex.join(['pgfs', 'unmount', '--force', str(record.path)])} ends it, and loses no write"
        super().__init__(f"The daemon of {record.path} (pid {pid}) does not answer.", hint)
        self.pid = pid


class NotRunning(PgfsError):
    def __init__(self, record: Record) -> None:
        hint = f"read {record.log}; pgfs mount --all brings it back"
        super().__init__(f"The daemon of {record.path} is not running. {record.why_ended() or ''}".strip(), hint)


@contextmanager
def socket_path(directory: str | os.PathLike[str]) -> Iterator[str]:
    """A path to the control socket in a directory, short enough for a socket address however long PGFS_HOME is."""
    descriptor = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)


class Daemon:
    """A running daemon, as a command sees it. Each request makes a connection of its own."""

    def __init__(self, record: Record, description: protocol.Description, socket_identity: object) -> None:
        self.record = record
        self.description = description
        self._directory = os.fspath(record.directory)
        self._socket = socket_identity

    def is_still_there(self) -> bool:
        """Whether the same process still serves the same socket. It sends no request."""
        return _identity(self._directory) == self._socket and os.path.exists(f"/proc/{self.description.pid}/fd/0")

    @classmethod
    def reach(cls, record: Record) -> "Daemon | None":
        """None if the daemon is not running. A daemon of an older release is first asked to hand over to this pgfs."""
        daemon = cls._described(record)
        if daemon and daemon.description.protocol < protocol.VERSION:
            with suppress(PgfsError):  # the old daemon can still be read from, and unmounted
                return daemon.upgraded()
        return daemon

    @classmethod
    def _described(cls, record: Record) -> "Daemon | None":
        identity = _identity(record.directory)
        if not (line := _exchange(record, protocol.Describe(), _DESCRIBE_SECONDS)):
            return None
        return cls(record, protocol.decode_reply(line, protocol.Description), identity)

    def upgraded(self) -> "Daemon":
        """Has this installation of pgfs take over the mount, and returns its daemon."""
        self.ask(protocol.Upgrade(os.fsencode(sys.executable)), type(None))
        if not (daemon := self._described(self.record)):
            raise NotRunning(self.record)
        return daemon

    def ask(self, request: protocol.Request, answer: type[T], notify: Callable[[str], None] | None = None) -> T:
        if not isinstance(request, protocol.Repeatable):
            self._require_same_release()
        return self._decode(_exchange(self.record, request, None, notify), answer)  # the daemon bounds its own waits

    def ask_if_running(self, request: protocol.Request, answer: type[T]) -> T | None:
        """For a command that needs no mount. None if this one has ended since reach(), and the request did nothing."""
        if not (is_repeatable := isinstance(request, protocol.Repeatable)):
            self._require_same_release()
        line = _exchange(self.record, request, None)
        if not line and (is_repeatable or line is None) and not self._described(self.record):
            return None
        return self._decode(line, answer)

    @contextmanager
    def borrow(
        self, request: protocol.Borrow, returned: list[protocol.Returned]
    ) -> Iterator[tuple["Loan", Callable[[], None]]]:
        """Borrows the mount's lease for an edit. Yields the loan, and a function that sends a keep-alive.

        When the block ends, the mount's final answer is appended to `returned`.
        """
        from pgfs.model.edits import Loan

        self._require_same_release()
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:

            def reply() -> bytes:
                with suppress(ConnectionError):
                    return replies.readline()
                return b""

            def show_life() -> None:
                with suppress(OSError):
                    connection.send(b".", socket.MSG_DONTWAIT)

            try:
                _send(connection, self.record, request, None)
            except (FileNotFoundError, ConnectionError):
                raise NotRunning(self.record) from None
            loan = self._decode(reply(), Loan)
            try:
                yield loan, show_life
            finally:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            if (line := reply()).endswith(b"\n"):
                returned.append(self._decode(line, protocol.Returned))
            else:  # the daemon died; its successor, or else the next mount, shows the change
                _exchange(self.record, protocol.CatchUp(), None)

    def _require_same_release(self) -> None:
        if self.description.protocol != protocol.VERSION:
            raise PgfsError(
                "The mount's daemon is of another release of pgfs, and did nothing.", protocol.AFTER_UPGRADE
            )

    def _decode(self, line: bytes | None, answer: type[T]) -> T:
        if not (line and line.endswith(b"\n")):
            raise self._ended()
        return protocol.decode_reply(line, answer)

    def _ended(self) -> PgfsError:
        return PgfsError(
            f"The daemon of {self.record.path} ended before it answered.",
            "pgfs log shows whether that was done; pgfs status, whether the mount goes on",
        )


def ask_within(record: Record, request: protocol.Request, answer: type[T], seconds: float) -> T:
    """Raises NotRunning, or Unresponsive."""
    if not (line := _exchange(record, request, seconds)):
        raise NotRunning(record)
    return protocol.decode_reply(line, answer)


def _identity(directory: str | os.PathLike[str]) -> object:
    with suppress(OSError):
        found = os.stat(f"{directory}/control.sock")
        return found.st_ino, found.st_ctime_ns
    return None


def _exchange(
    record: Record, request: protocol.Request, seconds: float | None, notify: Callable[[str], None] | None = None
) -> bytes | None:
    """Returns the reply's line. That is empty if no daemon answered, and None if none was listening.

    A repeatable request is sent again after a takeover.
    """
    for _ in range(_ATTEMPTS if isinstance(request, protocol.Repeatable) else 1):
        if line := _attempt(record, request, seconds, notify):
            break
    return line


def _attempt(
    record: Record, request: protocol.Request, seconds: float | None, notify: Callable[[str], None] | None
) -> bytes | None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            _send(connection, record, request, seconds)
            with connection.makefile("rb") as replies:
                while (line := replies.readline()).startswith(protocol.NOTICE) and line.endswith(b"\n"):
                    if notify and (text := msgspec.json.decode(line)["notice"]):
                        notify(text)
            return line if line.endswith(b"\n") else b""
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except ConnectionError:
            return b""
        except TimeoutError:
            pid, _, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            raise Unresponsive(record, pid) from None
        except BlockingIOError:  # the socket's backlog is full of unanswered connections
            raise Unresponsive(record, lock_holder(record)) from None


def lock_holder(record: Record) -> int:
    """The pid of the mount's daemon, or 0. It sends no request."""
    import fcntl

    with suppress(OSError), open(record.directory / PID_LOCK, "rb") as file:
        kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)))
        return 0 if kind == fcntl.F_UNLCK else int(pid)
    return 0


def _send(connection: socket.socket, record: Record, request: protocol.Request, seconds: float | None) -> None:
    with socket_path(record.directory) as path:
        try:
            if seconds:  # settimeout() would make it give up at once on a daemon that is only busy
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", math.ceil(seconds), 0))
            connection.connect(path)
        except PermissionError as error:
            hint = "a sandbox may forbid sockets: run the command outside it, use pgfs mcp, or read .pgfs/README"
            raise PgfsError(f"Cannot reach the daemon of {record.path}: {error.strerror}.", hint) from None
    connection.settimeout(seconds)
    with suppress(ConnectionError):  # the daemon refuses an overlong request without reading all of it
        connection.sendall(msgspec.json.encode(request) + b"\n")


class DaemonEnded(PgfsError):
    """The daemon died in the middle of a Conversation."""


class Conversation:
    """A request that hands descriptors to the daemon, and whose connection stays open after the first answer."""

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
        """Sends one byte. False if the daemon is gone."""
        with suppress(OSError):
            return bool(self.connection.send(bytes([byte])))
        return False

    def listen(self) -> None:
        """Waits until the daemon sends more."""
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
