"""Keeps steps and their processes in the recovery log, so that writes keep their step across a takeover."""

import itertools
import json
from dataclasses import dataclass
from typing import Literal, TypeVar

import msgspec

from pgfs.agents.attribution import Attribution
from pgfs.agents.step_hosts import AgentSession, Call, StepHost
from pgfs.daemon.steps.admission import AdmittedStep
from pgfs.model.operations import Caller
from pgfs.processes import Birth
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

T = TypeVar("T")
Phase = Literal["open", "interrupted", "ended"]

_REMEMBERED_STEPS = 2000
"""Ended steps are kept too, since a process that one left running still writes under it."""


@dataclass(eq=False)
class RunningStep:
    """A step that has been admitted. It counts as interrupted when the process `owner` dies."""

    admitted: AdmittedStep
    owner: Birth
    directory: str
    host: StepHost | None = None
    call: Call | None = None
    root: Birth | None = None
    """The first process of a run."""
    began_after: int = 0
    """The head when the step began."""
    key: int | None = None
    """Its row in the recovery log."""


class _Host(msgspec.Struct):
    birth: Birth
    above: frozenset[int]
    named_actor: str | None
    agent: str | None
    sessions: dict[str, AgentSession]


class _Step(msgspec.Struct):
    phase: Phase
    admitted: AdmittedStep | None
    owner: Birth
    directory: str
    host: Birth | None
    call: Call | None
    root: Birth | None
    root_caller: Caller | None
    began_after: int


class SavedSteps:
    def __init__(self, recovery: RecoveryLog, attribution: Attribution) -> None:
        self._recovery, self._attribution = recovery, attribution
        self._hosts: RecoveryTable[str] = recovery.table("hosts", str)
        self._steps: RecoveryTable[str] = recovery.table("steps", str)
        self._strangers: RecoveryTable[tuple[Birth, set[int]]] = recovery.table("strangers", tuple[Birth, set[int]])
        attribution.strangers = {birth: set(pids) for birth, pids in self._strangers.values()}
        attribution.save_strangers = self._note_strangers
        self._keys = itertools.count(max(self._steps, default=0) + 1)
        self._over: dict[int, None] = {}

    def restore(self) -> tuple[list[RunningStep], list[RunningStep]]:
        """Returns the open steps and the interrupted ones, and restores the attribution's hosts and runs."""
        hosts, found = self._attribution.hosts, dict[Phase, list[RunningStep]](open=[], interrupted=[])
        for host in (_decode(row, _Host) for row in self._hosts.values()):
            hosts[host.birth] = StepHost(*msgspec.structs.astuple(host))
        for key, step in ((key, _decode(row, _Step)) for key, row in sorted(self._steps.items())):
            if (maker := hosts.get(step.host or (0, 0))) and step.call:
                maker.calls.append(step.call)
                maker.open_calls += [step.call] * (step.call.closed is None)
            if step.root and step.root_caller:
                self._attribution.runs[step.root] = step.root_caller
            if step.admitted:
                running = RunningStep(
                    step.admitted, step.owner, step.directory, maker, step.call, step.root, step.began_after, key
                )
                found[step.phase].append(running)
            if step.phase != "open":
                self._over[key] = None
        self._attribution.generation += 1
        return found["open"], found["interrupted"]

    def note(self, running: RunningStep, phase: Phase) -> None:
        if running.key is None:
            running.key = next(self._keys)
        host, root = running.host, running.root
        step = _Step(
            phase, None if phase == "ended" else running.admitted, running.owner, running.directory,
            host.birth if host else None, running.call, root, self._attribution.runs.get(root or (0, 0)),
            running.began_after,
        )  # fmt: skip
        self._steps.put(running.key, _encode(step))
        if phase != "open":
            self._over[running.key] = None
            if len(self._over) > _REMEMBERED_STEPS:
                self._steps.remove(oldest := next(iter(self._over)))
                del self._over[oldest]
        if host and _key(host.birth) not in self._hosts:
            self.note_host(host)
        self._recovery.save()

    def note_host(self, host: StepHost) -> None:
        row = _encode(_Host(host.birth, host.above, host.named_actor, host.agent, host.sessions))
        if (earlier := self._hosts.get(_key(host.birth))) is None:
            for key in self._hosts.keys() - map(_key, self._attribution.hosts):
                self._hosts.remove(key)
        if row != earlier:
            self._hosts.put(_key(host.birth), row)
            self._recovery.save()

    def _note_strangers(self) -> None:
        rows = {_key(birth): (birth, set(pids)) for birth, pids in self._attribution.strangers.items()}
        if rows != self._strangers:
            self._strangers.touched.update(rows, self._strangers)
            self._strangers.clear()
            self._strangers.update(rows)
            self._recovery.save()


def _key(birth: Birth) -> int:
    return birth[0] << 22 | birth[1]  # a pid has at most 22 bits


def _encode(row: object) -> str:
    """Commands and variables may hold lone surrogates, which only the standard library's JSON carries."""
    return json.dumps(msgspec.to_builtins(row))


def _decode(row: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(row), kind)
