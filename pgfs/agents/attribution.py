"""Finds the actor and the step of a process, from its environment and its ancestors."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from pgfs import config, processes
from pgfs.agents import sessions
from pgfs.agents.step_hosts import Call, StepHost
from pgfs.agents.vendors import BY_NAME
from pgfs.model.databases import SERVER_ACTOR
from pgfs.model.operations import Caller
from pgfs.processes import Birth, ProcessInfo

_REMEMBERED_HOSTS = 64


@dataclass(frozen=True, slots=True)
class Identity:
    """Who a process is. If it has a `host`, its step can differ from one write to the next."""

    caller: Caller
    host: StepHost | None = None
    is_host: bool = False
    likely_call: Call | None = None
    """The call that was open when the process started, if nothing else ties the process to a call."""
    keeps_actor: bool = False
    """Its actor was set explicitly, so a call gives it only a step."""

    def caller_of_command(self, thread: int) -> Caller:
        """The caller of a command that one of pgfs's own processes sends, such as its MCP server."""
        call = self.host and self.host.call_of_own_tool()
        return (
            _within(self.caller, call, self.keeps_actor)
            if call and not self.likely_call
            else self.caller_of_write(thread, b"")
        )

    def caller_of_write(self, thread: int, path: bytes) -> Caller:
        if not (host := self.host):
            return self.caller
        if self.is_host:
            call = host.call_of_thread(thread, path)
        else:
            call = host.call_naming(path)
            if not call and (likely_call := self.likely_call):
                is_lasting = self._lasts(likely_call) or likely_call.may_follow_up(path)
                call = likely_call if is_lasting or not likely_call.closed else None
        if not call and self.is_host and host.agent and not self.keeps_actor:
            return replace(self.caller, actor=host.actor)
        return _within(self.caller, call, self.keeps_actor)

    def steps_of_read(self, thread: int, path: bytes) -> list[int]:
        """Several only if parallel calls name the same file."""
        own, host = self.caller.step, self.host
        if host and self.is_host:
            calls: list[Call | None] = [*host.calls_reading(path)] or [host.call_of_thread(thread, path)]
        elif host and (call := self.likely_call) and (self._lasts(call) or not call.closed):
            calls = [call]
        elif host:
            calls = [*host.calls_reading(path)]
        else:
            return [own] if own else []
        steps = [max(call.step or 0, own or 0) for call in calls if call] or [own or 0]
        return [step for step in steps if step]

    @property
    def lasting_step(self) -> int | None:
        """The step that the process belongs to even after that step's end."""
        call = self.likely_call
        return self.caller.step or (call.step if call and self._lasts(call) else None)

    def _lasts(self, call: Call) -> bool:
        """An agent's call without a command does not keep the processes that began during it, such as servers."""
        return call.command is not None or not (self.host and self.host.agent)


class Attribution:
    """What one mount knows about running agents and steps.

    Only the trio thread changes it, while other threads read it.
    """

    def __init__(self, workspace_uuid: str) -> None:
        self._workspace_uuid = workspace_uuid
        self.hosts: dict[Birth, StepHost] = {}
        self.runs: dict[Birth, Caller] = {}
        """The first process of each `pgfs run`, which identifies descendants that clear their environment."""
        self.strangers: dict[Birth, set[int]] = {}
        """For each process that has sent ListStrangers, the pids of the writers that it did not start."""
        self.save_strangers: Callable[[], None] = lambda: None
        """Saves `strangers` in the recovery log. The trio thread calls it after a process has been identified."""
        self.keeper: int | None = None
        """The first process of the sandbox."""
        self.database_servers: frozenset[Birth] = frozenset()
        self.jobs: dict[int, Caller] = {}
        """The caller of each job in the sandbox, by the job's tag."""
        self.generation = 0
        """Raised whenever identities that were found earlier may be out of date."""

    def host(self, lineage: list[ProcessInfo], named_actor: str | None) -> StepHost:
        birth = lineage[0].birth
        if birth not in self.hosts:
            idle = [host for host in self.hosts.values() if not processes.is_alive(host.birth) and not host.open_calls]
            for host in idle[:-_REMEMBERED_HOSTS]:
                del self.hosts[host.birth]
            self.hosts[birth] = StepHost(birth, frozenset(process.pid for process in lineage[1:]), named_actor)
            self.generation += 1
        return self.hosts[birth]

    def strangers_to(self, pid: int, writers: Iterable[int]) -> list[int]:
        """The writers that a process did not start.

        `writers` are the pids with open files, which may write without being identified again.
        """
        if not (process := processes.find(pid)):
            return []
        if process.birth not in self.strangers:
            living = {birth: pids for birth, pids in self.strangers.items() if processes.is_alive(birth)}
            self.strangers = living | {process.birth: set()}
            self.generation += 1
            for writer in writers:
                self._note_writer(writer)
            self.save_strangers()
        return list(self.strangers[process.birth])

    def _note_writer(self, pid: int) -> None:
        lineage = processes.lineage(pid)
        for birth, strangers in self.strangers.items() if lineage else ():
            (strangers.discard if processes.was_started_by(lineage, birth) else strangers.add)(pid)

    def identify(self, pid: int, uid: int, environment: dict[str, str]) -> Identity:
        """Call in a thread. A sandboxed process gets the actor of its job, whatever it does to its environment."""
        if pid == self.keeper:
            return Identity(Caller("pgfs"))
        if self.database_servers and any(each.birth in self.database_servers for each in processes.lineage(pid)):
            return Identity(Caller(SERVER_ACTOR, is_agent=True))  # SQL can read files, so the policy must bind it
        if self.strangers:
            self._note_writer(pid)
        found = self._identify(pid, uid, environment)
        if self.keeper is None:
            return found
        if job := self.jobs.get(processes.job_tag(pid) or 0):
            caller = replace(found.caller, actor=job.actor, step=max(found.caller.step or 0, job.step or 0) or None)
            return dataclasses.replace(found, caller=replace(caller, is_agent=True), keeps_actor=True)
        is_inside = any(process.pid == self.keeper for process in processes.lineage(pid))
        return Identity(Caller(is_agent=True)) if is_inside else found

    def _identify(self, pid: int, uid: int, environment: dict[str, str]) -> Identity:
        agents, hosts = sessions.agents(), dict(self.hosts)
        lineage = processes.lineage(pid) if agents or hosts or self.runs else []
        caller = sessions.recognise(environment, uid, self._workspace_uuid, lineage, agents)
        named = sessions.named_actor(environment)
        for process in lineage:
            if run := self.runs.get(process.birth):
                is_plain = caller.actor == config.user_name(uid) and not named
                step = max(caller.step or 0, run.step or 0)
                caller = replace(run if is_plain else caller, step=step)
                break
        found: Identity | None = None
        for index, process in enumerate(lineage):
            if host := hosts.get(process.birth):
                keeps_actor = named not in (None, host.named_actor)
                call, is_sure = (
                    host.call_of_descendant(lineage[:index], sessions.named_sessions(environment))
                    if index
                    else (None, False)
                )
                if is_sure or found:
                    caller = _within(caller, call, keeps_actor or bool(found and found.host and found.host.agent))
                if not found:
                    found = Identity(caller, None if is_sure else host, not index, call, keeps_actor)
        if found:
            return Identity(caller, found.host, found.is_host, found.likely_call, found.keeps_actor)
        return Identity(_of_orphan(caller, environment, lineage, list(hosts.values())))


def _within(caller: Caller, call: Call | None, keeps_actor: bool) -> Caller:
    """The caller as part of the call.

    If it is in a step already, the later of the two steps is the inner one, and wins.
    """
    if not call or (call.step or 0) < (caller.step or 0):
        return caller
    if keeps_actor or call.actor == caller.actor:
        return replace(caller, step=call.step)
    return replace(caller, actor=call.actor, step=call.step, is_agent=True)


def _of_orphan(
    caller: Caller, environment: dict[str, str], lineage: list[ProcessInfo], hosts: list[StepHost]
) -> Caller:
    """Attributes a process that a tool left running. It has lost its ancestors, but still has its agent's variables."""
    hosts = [host for host in hosts if host.agent and BY_NAME[host.agent].marker in environment]
    if named := sessions.named_sessions(environment):
        hosts = [host for host in hosts if not host.sessions.keys().isdisjoint(named)]
    calls, is_orphan = list[Call](), False
    for host in hosts:
        top = next((i for i, p in enumerate(lineage) if p.parent in host.above | {1} and p.birth > host.birth), None)
        if top is not None and BY_NAME[str(host.agent)].marker in (processes.environment(lineage[top].pid) or ()):
            is_orphan = True
            calls += filter(None, host.call_of_descendant(lineage[: top + 1], named, is_orphan=True)[:1])
    if len(calls) == 1:
        return replace(_within(caller, calls[0], sessions.named_actor(environment) is not None), is_agent=True)
    return replace(caller, actor=None, is_agent=True) if is_orphan and not caller.is_agent else caller
