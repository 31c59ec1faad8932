"""Decides which step a write belongs to, among the steps of one host.

A host is a process that makes steps: an agent, or a program that uses the API. Its steps may overlap. A write gets a
step only if the evidence leaves exactly one, and otherwise None.
"""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pgfs import processes
from pgfs.model import paths
from pgfs.processes import Birth, ProcessInfo

_REMEMBERED_CALLS = 2000
_QUOTING = re.compile(r"""[\s'"\\]+""")
_CALL_VARIABLE = "CODEX_TOOL_CALL_ID"


@dataclass(eq=False, slots=True)
class Call:
    """A step, with the evidence that can tie a process or a write to it."""

    step: int | None
    """None if the step could not be journaled."""
    actor: str | None
    opened: Birth
    closed: Birth | None = None
    command: str | None = None
    paths: tuple[bytes, ...] = ()
    parent: int | None = None
    thread: int | None = None
    session: str | None = None
    delegate: str | None = None
    id: str | None = None
    """The agent's id for the call, or else a digest of the tool and its arguments."""
    tool: str = ""
    subjects: tuple[bytes, ...] = ()
    """The paths in its arguments, which it may read."""

    def saw_start(self, birth: Birth) -> bool:
        return self.opened < birth and (self.closed is None or birth <= self.closed)

    def saw_pid(self, pid: int) -> bool:
        """Whether the kernel gave out this pid during the call. Pids wrap around at pid_max."""
        first, last = self.opened[1], (self.closed or processes.present())[1]
        return first < pid <= last if first <= last else not last < pid <= first

    def names(self, path: bytes) -> bool:
        return path in self.paths

    def may_follow_up(self, path: bytes) -> bool:
        """Whether the path is beside one of its files.

        A formatter that the agent starts for an edit may write there later.
        """
        return any(paths.split(own)[0] == paths.split(path)[0] for own in self.paths)

    def may_name(self, path: bytes) -> bool:
        """Whether the path is a directory above one of the call's files, or a temporary file beside one."""
        if not path:
            return False
        directory, name = paths.split(path)
        return any(
            own.startswith(path + b"/") or (paths.split(own)[0] == directory and paths.split(own)[1] + b"." in name)
            for own in self.paths
        )


@dataclass(eq=False, slots=True)
class AgentSession:
    actor: str
    prompt: str | None = None
    model: str | None = None
    is_at_work: bool = False
    turn: int | None = None
    """A random number for the latest prompt. Steps that share it are one task."""
    told_until: int | None = None
    """The version up to which the agent has been told of work that was taken back."""


@dataclass(eq=False)
class StepHost:
    """A process that makes steps, with its recent calls."""

    birth: Birth
    above: frozenset[int]
    """The pids of its ancestors, one of which adopts its orphans."""
    named_actor: str | None
    """PGFS_ACTOR in the environment that its children inherit."""
    agent: str | None = None
    sessions: dict[str, AgentSession] = field(default_factory=dict)
    """The most recently active session is last."""
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_CALLS))
    open_calls: list[Call] = field(default_factory=list)

    @property
    def actor(self) -> str | None:
        sessions = list(self.sessions.values())
        actors = {session.actor for session in [s for s in sessions if s.is_at_work] or sessions[-1:]}
        return actors.pop() if len(actors) == 1 else None

    def open(self, call: Call) -> None:
        self.calls.append(call)
        self.open_calls.append(call)

    def close(self, call: Call) -> None:
        if call.closed is None:
            call.closed = processes.present()
            self.open_calls.remove(call)

    def call_naming(self, path: bytes) -> Call | None:
        calls = self.open_calls
        return _sole([call for call in calls if call.names(path)] or [call for call in calls if call.may_name(path)])

    def calls_reading(self, path: bytes) -> list[Call]:
        return [call for call in self.open_calls if path in call.subjects or call.names(path)]

    def call_of_own_tool(self) -> Call | None:
        return _sole(call for call in self.open_calls if call.tool.startswith("mcp") and "pgfs" in call.tool)

    def call_of_thread(self, thread: int, path: bytes) -> Call | None:
        """For a write by the host itself. An agent's writes to its own settings directory belong to no call."""
        if call := self.call_naming(path):
            return call
        if self.agent and (self.actor is None or paths.is_within(path, [b"/." + self.agent.encode()])):
            return None
        return _sole([call for call in self.open_calls if call.thread == thread] or self.open_calls)

    def call_of_descendant(
        self, chain: Sequence[ProcessInfo], sessions: list[str], is_orphan: bool = False
    ) -> tuple[Call | None, bool]:
        """For a write by a descendant. `chain` leads from the writer up to a child of the host.

        Also returns whether the answer is certain, since the process has the call's id or command.
        """
        own, root = self.sessions.keys() & sessions, chain[-1]
        calls = [call for call in list(self.calls) if not own or call.session in own]
        for process in (chain[0], root) if self.agent == "codex" else ():
            if wanted := (processes.environment(process.pid) or {}).get(_CALL_VARIABLE):
                return next((call for call in reversed(calls) if call.id == wanted), None), True
        possible = [call for call in calls if call.saw_start(root.birth)]
        if is_orphan and root.session != root.pid:  # its shell is gone, but the shell's pid lives on as the session id
            possible = [c for c in calls if c.opened < root.birth and c.saw_pid(root.session)]
        elif not possible:  # such as a shell that serves many calls
            possible = [c for c in calls if any(c.saw_start(process.birth) for process in chain)]
            return (call := _by_command(possible, chain)), call is not None
        if call := _by_command(possible, chain):
            return call, True
        if is_orphan and root.session == root.pid:
            return None, False
        started = [call for call in possible if call.thread and root.pid in _children(self.birth[1], call.thread)]
        return _sole(started or [call for call in possible if call.command is not None] or possible), False


def squeezed(command: str) -> str:
    """The command without blanks and quotes, so that it compares equal however a shell has quoted it."""
    return _QUOTING.sub("", command)


def _by_command(calls: list[Call], chain: Sequence[ProcessInfo]) -> Call | None:
    """Matches by command line.

    A shell has the whole command in its arguments, and a program that it exec'd has a part.
    """
    calls = [call for call in calls if call.command]
    for process in reversed(chain) if calls else ():  # outermost first, since a script may run another call's command
        line = squeezed(" ".join(processes.arguments(process.pid)))
        whole = [call for call in calls if str(call.command) in line]
        longest = max((len(str(call.command)) for call in whole), default=0)
        whole = [call for call in whole if len(str(call.command)) == longest]
        if found := whole or [call for call in calls if line and process is chain[-1] and line in str(call.command)]:
            return _sole(found)
    return None


def _sole(calls: Iterable[Call]) -> Call | None:
    """The only call, or None. A call that has another nested in it does not count."""
    calls = list(calls)
    outer = {call.parent for call in calls} - {None}
    inner = [call for call in calls if call.step not in outer]
    return inner[0] if len(inner) == 1 else None


def _children(pid: int, thread: int) -> set[int]:
    return set(map(int, (processes.read(pid, f"task/{thread}/children") or b"").split()))
