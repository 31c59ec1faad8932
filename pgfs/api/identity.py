"""Works out who the caller is: its actor, its step, and whether it acts for a process in a sandbox."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec
from msgspec.structs import replace

from pgfs import processes
from pgfs.agents import sessions
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.errors import RefusedError, UsageError
from pgfs.model.branches import Branch
from pgfs.model.operations import Caller
from pgfs.model.sandboxes import CONFINED, Confinement


@functools.cache
def confinement() -> Confinement | None:
    """If this command runs on behalf of a process in a sandbox: who that process is, and where it is."""
    return msgspec.json.decode(text, type=Confinement) if (text := os.environ.get(CONFINED)) else None


def forbid_in_sandbox(action: str) -> None:
    if confinement():
        raise RefusedError(f"A sandbox may not {action}.", "a person does that outside it")


_client: int | None = None


def act_for(pid: int) -> None:
    """For a worker of the command server: what this process does counts as done by that one."""
    global _client
    _client = pid


def is_stand_in() -> bool:
    return _client is not None


_within: ContextVar[tuple[str, Caller] | None] = ContextVar("within", default=None)


@contextmanager
def as_caller(branch: Branch, who: Caller) -> Iterator[None]:
    """Within the block, in this thread or task, caller() returns `who` for the branch's workspace."""
    token = _within.set((branch.workspace_key, who))
    try:
        yield
    finally:
        _within.reset(token)


_open_steps: list[tuple[str, Caller]] = []


@contextmanager
def in_step(branch: Branch, who: Caller) -> Iterator[None]:
    """As as_caller(), for a step. Other threads find it through steps_elsewhere()."""
    _open_steps.append(entry := (branch.workspace_key, who))
    try:
        with as_caller(branch, who):
            yield
    finally:
        _open_steps.remove(entry)


def steps_elsewhere(branch: Branch) -> list[Caller]:
    """The open steps for which this thread may be working, as pyarrow's threads do. Empty if it is in one itself."""
    if (inside := _within.get()) and inside[0] == branch.workspace_key:
        return []
    return [who for key, who in list(_open_steps) if key == branch.workspace_key]


def open_step(branch: Branch) -> int | None:
    """The step whose block this thread or task is in."""
    return inside[1].step if (inside := _within.get()) and inside[0] == branch.workspace_key else None


def caller(branch: Branch | None = None, daemon: Daemon | None = None) -> Caller:
    """The actor and the step under which this process's changes are logged."""
    if confined := confinement():
        return replace(confined.caller, process="pgfs")
    if branch and (inside := _within.get()) and inside[0] == branch.workspace_key:
        return inside[1]
    agents, pid = sessions.agents(), _client or os.getpid()
    lineage = processes.lineage(pid) if agents else []
    found = sessions.recognise(os.environ, os.geteuid(), branch.workspace_uuid if branch else None, lineage, agents)
    if daemon and (daemon.description.tracks_steps or (agents and found.is_agent)):
        seen = daemon.ask_if_running(protocol.Identify(_client or threading.get_native_id(), _client), Caller) or found
        found = replace(found, step=max(found.step or 0, seen.step or 0) or None)
        if seen.is_agent and seen.actor and not sessions.named_actor(os.environ):
            found = replace(found, actor=seen.actor, is_agent=True)
    return replace(found, process="pgfs", pid=pid)


def acting_as(who: Caller, actor: str | None) -> Caller:
    """The caller under the actor's name that was given, which makes it an agent."""
    if actor is None or actor == who.actor:
        return who
    if not actor.strip() or not actor.isprintable() or len(actor.encode()) > sessions.LONGEST_ACTOR:
        raise UsageError(
            f"An actor's name is printable text of 1 to {sessions.LONGEST_ACTOR} bytes.", "use one such as agent-1"
        )
    return replace(who, actor=actor, is_agent=True)
