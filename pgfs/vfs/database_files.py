"""The files of development databases: only their servers may change them, and a change counts as its client's."""

import errno
import os
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from pgfs import processes
from pgfs.model.databases import SERVER_ACTOR, SHARED_MARK, directory_of
from pgfs.model.limits import DATABASES, LAYER
from pgfs.model.operations import ROOT, Caller, Operation
from pgfs.vfs.callers import Callers
from pgfs.vfs.gate import refusal
from pgfs.vfs.handles import Handle
from pgfs.vfs.reads import NewRead
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

TOP = DATABASES.encode()
_SMALL_TABLE = 1 << 20
_LAYER, BELOW = LAYER.encode(), TOP + b"/"


class _Client(NamedTuple):
    pid: int
    uid: int = os.geteuid()
    gid: int = 0
    umask: int = 0


class DatabaseFiles:
    def __init__(self, callers: Callers, recovery: RecoveryLog) -> None:
        self._callers = callers
        self.backends: RecoveryTable[tuple[int, Caller]] = recovery.table("backends", tuple[int, Caller])
        """For each server process that has a client, the client's pid, and who it was when it connected."""
        self._visitors: set[tuple[int, str]] = set()
        """Each open step that has connected, with the database's name."""

    async def client(self, pid: int) -> Caller:
        return (await self._callers.inspect(pid, os.geteuid(), b"")).caller_of_write(pid, b"")

    async def adopt(self, backend: int, client: int, name: str, open_steps: Collection[int]) -> list[NewRead]:
        """Returns notes of the steps that use the database, and of those that are not alone in that.

        The server writes some commits itself. These notes tell a revert whose those can be.
        """
        caller = await self.client(client)
        for ended in [pid for pid in self.backends if not processes.find(pid)]:
            self.backends.remove(ended)
        self.backends.put(backend, (client, caller))
        top, own = directory_of(name), [caller.step] if caller.step else []
        self._visitors = {(step, each) for step, each in self._visitors if step in open_steps} | {
            (s, name) for s in own
        }
        is_alone = all(other.step == caller.step for _, other in self.backends.values())
        disturbed = [step for step, each in self._visitors if each == name and (step != caller.step or not is_alone)]
        marks = [(step, top) for step in own] + [(step, top + SHARED_MARK) for step in disturbed]
        return [(step, path.encode(), ROOT) for step, path in marks]

    def writer(self, handle: Handle, path: bytes) -> Caller:
        """A backend writes the log when its client commits. It writes other files whenever it needs room."""
        if not ((found := self.backends.get(handle.thread)) and path.startswith(BELOW)):
            return handle.caller
        if b"/pg_wal/" not in path:
            return replace(handle.caller, pid=handle.thread)
        now = self._callers.identify(_Client(found[0]), b"")
        caller = now if now.pid == found[0] else found[1]
        return replace(caller, process=handle.caller.process)

    def is_vital(self, operation: Operation) -> bool:
        """Whether it goes ahead beyond the quota. A server that cannot write its log cannot delete data either.

        So only a client's statement that enlarges a large table is refused, which PostgreSQL reports as an error.
        """
        path = operation.path
        if not path.startswith(BELOW):
            return False
        is_growth = operation.kind == "write" and operation.attributes.size > max(operation.old_size, _SMALL_TABLE)
        return not (is_growth and b"/data/base/" in path and operation.caller.pid in self.backends)

    def admit(self, operation: Operation) -> None:
        """Writes through a handle are not checked again: the check was made when it was opened."""
        if operation.kind not in ("write", "close", "flush"):
            for path in filter(None, (operation.path, operation.old_path)):
                if path == _LAYER and operation.kind in ("rename", "exchange", "symlink"):
                    raise refusal(errno.EACCES)
                self.admit_path(operation.caller, path)

    def admit_path(self, caller: Caller, path: bytes) -> None:
        """A server obeys its settings and runs outside the sandbox, so changing its files would be a way out."""
        if (path == TOP or path.startswith(BELOW)) and caller.actor != SERVER_ACTOR:
            raise refusal(errno.EACCES)
