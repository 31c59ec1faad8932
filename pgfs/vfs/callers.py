"""Finds out who is behind a request."""

import os
from collections import OrderedDict
from typing import Protocol

import trio

from pgfs.config import user_name
from pgfs.model import paths
from pgfs.model.operations import Caller
from pgfs.vfs.waiting import NotYet

_REMEMBERED_THREADS = 400  # each holds a descriptor
_PATIENCE_SECONDS = 1
_LONGEST_ACTOR = 256
_ACTOR = b"PGFS_ACTOR="


class Credentials(Protocol):
    @property
    def uid(self) -> int: ...
    @property
    def gid(self) -> int: ...
    @property
    def pid(self) -> int:
        """Of the calling thread; 0 if it is outside the daemon's pid namespace."""


class _Thread:
    __slots__ = ("caller", "program", "stat")

    def __init__(self, stat: int) -> None:
        self.stat = stat
        """An open /proc/TID/stat. It fails once the thread is gone, even if the number is used again."""
        self.program: object = None
        self.caller = Caller()


class Callers:
    def __init__(self) -> None:
        self._threads: OrderedDict[int, _Thread] = OrderedDict()

    def identify(self, credentials: Credentials) -> Caller:
        tid, uid = credentials.pid, credentials.uid
        try:
            thread, stat = self._stat(tid)
        except OSError:
            return Caller()
        # exec moves the environment, and the name usually changes too.
        name = stat[stat.index(b"(") + 1 : stat.rindex(b")")]
        program = (name, uid, stat.rsplit(b" ", 5)[1:5])
        if thread.program == program:
            return thread.caller

        async def inspect() -> None:
            # Reading an environment can wait for a page of this very mount, so it needs a thread and a bound.
            caller = Caller(None, paths.as_text(name), tid)
            with trio.move_on_after(_PATIENCE_SECONDS):
                caller = await trio.to_thread.run_sync(_inspect, tid, uid, caller, abandon_on_cancel=True)
            thread.program, thread.caller = program, caller

        raise NotYet(inspect)

    def _stat(self, tid: int) -> tuple[_Thread, bytes]:
        if thread := self._threads.get(tid):
            try:
                self._threads.move_to_end(tid)
                return thread, os.pread(thread.stat, 1024, 0)
            except OSError:
                os.close(self._threads.pop(tid).stat)
        thread = self._threads[tid] = _Thread(os.open(f"/proc/{tid}/task/{tid}/stat", os.O_RDONLY))
        if len(self._threads) > _REMEMBERED_THREADS:
            os.close(self._threads.popitem(last=False)[1].stat)
        return thread, os.pread(thread.stat, 1024, 0)


def _inspect(tid: int, uid: int, unknown: Caller) -> Caller:
    caller = unknown
    try:
        pid = int(_read(tid, "status").partition(b"\nTgid:")[2].split(None, 1)[0])
        caller = Caller(None, paths.as_text(_read(pid, "comm").rstrip(b"\n")), pid)
        named = [entry for entry in _read(tid, "environ").split(b"\0") if entry.startswith(_ACTOR)]
    except OSError:
        return caller
    actor = paths.as_text(named[0][len(_ACTOR) :][:_LONGEST_ACTOR]) if named else ""
    return Caller(actor or user_name(uid), caller.process, pid)


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()
