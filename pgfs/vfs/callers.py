"""Finds the process, the actor and the step behind a request, and caches them for each thread."""

import dataclasses
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

import trio
from msgspec.structs import replace

from pgfs import processes
from pgfs.agents import sessions
from pgfs.agents.attribution import Attribution, Identity
from pgfs.model import paths
from pgfs.model.operations import Caller
from pgfs.vfs.gate import NotYet

_REMEMBERED_THREADS = 400  # each holds a descriptor
_PATIENCE_SECONDS = 1
_OUTSIDE_ACTOR = "PGFS_OUTSIDE_ACTOR"
"""A variable of the daemon. It names the actor of all processes in other pid namespaces, which cannot be inspected."""


class Credentials(Protocol):
    @property
    def uid(self) -> int: ...
    @property
    def gid(self) -> int: ...
    @property
    def umask(self) -> int:
        """Only in a request that creates something."""

    @property
    def pid(self) -> int:
        """Of the calling thread; 0 if it is outside the daemon's pid namespace."""


class _Thread:
    __slots__ = ("commands", "identity", "program", "stat")

    def __init__(self, stat: int) -> None:
        self.stat = stat
        """An open /proc/TID/stat. It fails once the thread is gone, even if the number is used again."""
        self.program: object = None
        self.identity = Identity(Caller())
        self.commands: list[list[str]] | None = None


class Callers:
    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self._threads: OrderedDict[int, _Thread] = OrderedDict()
        name = sessions.named_actor(os.environ, _OUTSIDE_ACTOR)
        self._outsider = Caller(name, is_agent=name is not None)

    def identify(self, credentials: Credentials, path: bytes) -> Caller:
        """`path` is the path that the request changes."""
        return self.identity(credentials).caller_of_write(credentials.pid, path)

    def identity(self, credentials: Credentials) -> Identity:
        tid, uid = credentials.pid, credentials.uid
        try:
            thread, stat = self._stat(tid)
        except OSError:
            return Identity(Caller() if tid else self._outsider)
        # exec moves the environment, and the name usually changes too.
        name = stat[stat.index(b"(") + 1 : stat.rindex(b")")]
        program = (name, uid, stat.rsplit(b" ", 5)[1:5], self._attribution.generation)
        if thread.program == program:
            return thread.identity

        async def inspect() -> None:
            thread.identity, thread.program = await self.inspect(tid, uid, name), program
            thread.commands = None
            self._attribution.save_strangers()

        raise NotYet(inspect)

    def commands(self, credentials: Credentials, is_agent: Callable[[Caller], bool]) -> list[list[str]]:
        """The arguments of a process that an agent started, and of its ancestors below the agent. Identify it first."""
        tid, uid = credentials.pid, credentials.uid
        if not (thread := self._threads.get(tid)):
            return []
        if thread.commands is not None:
            return thread.commands

        def read() -> list[list[str]]:
            found, agents = [], {agent.birth for agent in sessions.agents()}
            for process in processes.lineage(processes.pid_of(tid) or 0):
                who = self._inspect(process.pid, uid)
                if process.birth in agents or not (who and is_agent(who.caller)):
                    break
                found.append(processes.arguments(process.pid))
            return found

        async def inspect() -> None:
            found = []
            with trio.move_on_after(_PATIENCE_SECONDS):
                found = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
            thread.commands = found

        raise NotYet(inspect)

    async def inspect(self, tid: int, uid: int, name: bytes) -> Identity:
        """Reading an environment can wait for a page of this very mount, so it needs a thread and a bound."""
        unknown = Identity(Caller(None, paths.as_text(name), tid))
        with trio.move_on_after(_PATIENCE_SECONDS):
            return await trio.to_thread.run_sync(self._inspect, tid, uid, abandon_on_cancel=True) or unknown
        return unknown

    def _inspect(self, tid: int, uid: int) -> Identity | None:
        if (pid := processes.pid_of(tid)) is None:
            return None
        name = paths.as_text((processes.read(pid, "comm") or b"").rstrip(b"\n"))
        if (environment := processes.environment(tid)) is None:
            return Identity(Caller(None, name, pid))
        identity = self._attribution.identify(pid, uid, environment)
        return dataclasses.replace(identity, caller=replace(identity.caller, process=name, pid=pid))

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
