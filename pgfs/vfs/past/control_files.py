"""Answers for .pgfs/rollback and .pgfs/revert, and for a mkdir in .pgfs/savepoints.

Each runs the pgfs command as the caller, and answers when that has ended. It must act in the write itself: a close
never reaches the daemon in time, and shells ignore its errors.
"""

import errno
import itertools
import os
import secrets
import stat
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from pgfs.errors import PgfsError
from pgfs.model.limits import PAST_DIRECTORY
from pgfs.util.text import safe
from pgfs.vfs.callers import Credentials
from pgfs.vfs.gate import refusal
from pgfs.vfs.past import control_requests
from pgfs.vfs.past.access import Access, Asker, is_other_user
from pgfs.vfs.past.commands import Commands, Outcome
from pgfs.vfs.past.nodes import Node, own_attributes
from pgfs.vfs.past.trees import SAVEPOINTS, TOP
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

Answering = Callable[[], None]
"""Names the kernel's request in the recovery log. Nothing may be awaited between that and the answer."""

_KEPT_RESULTS = 100
_LONGEST_ECHO = 200
_REPEAT_SECONDS = 2
_PLAIN_MKDIR = 0o777
_VERDICTS = {0: ("done", 0), 3: ("refused", errno.EPERM), None: ("unknown", errno.EIO)}
_FAILED = "failed", errno.EINVAL


class Result(msgspec.Struct, array_like=True):
    name: bytes
    asker: Asker
    text: bytes


class Writer(msgspec.Struct, array_like=True):
    """The state of a control file that is open for writing."""

    is_in_comment: bool = False
    is_in_request: bool = False
    failure: tuple[int, bytes, int, float] | None = None
    """The offset, the request, the errno and the time of the last write, if it failed."""


class ControlFiles:
    def __init__(self, access: Access, commands: Commands, recovery: RecoveryLog, is_writable: bool) -> None:
        self._access, self._commands, self._is_writable = access, commands, is_writable
        self._results: RecoveryTable[Result] = recovery.table("control results", Result)
        self._writers: RecoveryTable[Writer] = recovery.table("control writers", Writer)
        self._numbers = itertools.count(max(self._results, default=0) + 1)

    async def asker(self, credentials: Credentials, name: bytes) -> Asker:
        return await self._access.asker(credentials, b"/%s/%s" % (PAST_DIRECTORY, name))

    async def file(self, credentials: Credentials, name: bytes) -> Node:
        """Each lookup gets an inode of its own.

        The kernel locks the inode during a write. A `ln` or a `mv` of the same inode would wait for that lock while it
        holds the lock of a directory, which the rollback needs.
        """
        asker = await self.asker(credentials, name)
        number = self.last_result(credentials, asker, name)
        attributes = own_attributes(stat.S_IFREG | 0o644, len(self.text(number)))
        owned = replace(attributes, uid=credentials.uid, gid=credentials.gid)
        return Node("control", TOP, name, owned, secrets.token_hex())

    def last_result(self, credentials: Credentials, asker: Asker, name: bytes) -> int:
        """Its number, or 0. Agents work side by side, so an agent's own come first, and among them its step's."""
        results = {n: each.asker for n, each in self._results.items() if each.name == name}
        if is_other_user(credentials):
            results = {n: writer for n, writer in results.items() if writer.uid == asker.uid}
        if self._access.is_agent(asker):
            own = [n for n, writer in results.items() if writer.caller.actor == asker.caller.actor]
            in_step = [n for n in own if asker.caller.step and results[n].caller.step == asker.caller.step]
            return max(in_step or own or results, default=0)
        return max(results, default=0)

    def text(self, result: int) -> bytes:
        return self._results[result].text if result in self._results else b""

    async def admit(self, credentials: Credentials) -> None:
        if not self._is_writable:
            raise refusal(errno.EROFS)
        await self._access.require_control(credentials)

    def open_for_writing(self, handle: int) -> None:
        self._writers.put(handle, Writer())

    def release(self, handle: int) -> None:
        if self._writers.remove(handle):
            self._commands.finish(handle)

    def forget(self) -> None:
        for number in list(self._results):
            self._results.remove(number)

    async def write(
        self, handle: int, asker: Asker, name: bytes, offset: int, data: bytes, answering: Answering
    ) -> tuple[int | None, int]:
        """Returns the number of its result, if it has one, and the errno or 0."""
        writer = self._writers[handle]
        request, is_in_comment = control_requests.request_in(data, writer.is_in_comment)
        # A buffered file sends a failed write again when it is closed.
        if (last := writer.failure) and last[:2] == (offset, request) and time.monotonic() < last[3] + _REPEAT_SECONDS:
            return None, last[2]
        is_torn = writer.is_in_request and bool(data.partition(b"\n")[0].strip())
        outcome = await self._run(handle, asker, name, request, is_torn) if request else None
        answering()
        self._commands.finish(handle)
        verdict, number = _VERDICTS.get(outcome.status, _FAILED) if outcome else ("", 0)
        is_unfinished = (b"\n" not in data and writer.is_in_request) or bool(data.rpartition(b"\n")[2].strip())
        failure = (offset, request, number, time.monotonic()) if number else None
        self._writers.put(handle, Writer(is_in_comment, is_unfinished and not is_in_comment, failure))
        return self._note(name, asker, request, verdict, outcome.output) if outcome else None, number

    async def take_savepoint(self, credentials: Credentials, name: bytes, mode: int) -> int | None:
        """Returns the command's exit status. Call finish_savepoint() with the answer.

        cp, rsync and tar create a directory with the mode of its original or with 700. They must take no savepoint.
        """
        await self.admit(credentials)
        if stat.S_IMODE(mode) != _PLAIN_MKDIR:
            raise refusal(errno.EROFS)
        asker = await self.asker(credentials, b"savepoints/" + name)
        return (await self._commands.change(SAVEPOINTS, asker.caller, ["savepoint", "--", os.fsdecode(name)])).status

    def finish_savepoint(self) -> None:
        """The kernel sends one mkdir at a time for a directory."""
        self._commands.finish(SAVEPOINTS)

    async def _run(self, handle: int, asker: Asker, name: bytes, request: bytes, is_torn: bool) -> Outcome:
        try:
            if is_torn:
                raise control_requests.torn(name)
            return await self._commands.change(handle, asker.caller, control_requests.arguments(name, request))
        except PgfsError as error:
            return Outcome(error.exit_status, f"pgfs: {error.cause}\nhint: {error.hint}\n".encode())

    def _note(self, name: bytes, asker: Asker, request: bytes, verdict: str, output: bytes) -> int:
        asked = safe(request[:_LONGEST_ECHO].decode(errors="backslashreplace")).replace("\n", " ")
        heading = f"{verdict}: {name.decode()} {asked} (asked by {safe(asker.caller.actor or 'an unknown actor')})"
        text = b"".join(b"# %s\n" % line for line in (heading.encode() + b"\n" + output).splitlines())
        self._results.put(number := next(self._numbers), Result(name, asker, text))
        self._results.remove(number - _KEPT_RESULTS)
        return number
