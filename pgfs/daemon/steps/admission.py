"""Decides whether a step may run: assesses its risk, journals it, and waits for supervisors and for approval."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Protocol, Self
from uuid import UUID

import trio
from msgspec.structs import replace

from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.control import protocol
from pgfs.errors import RefusedError, UnavailableError
from pgfs.history.journal import decisions, steps
from pgfs.history.journal.decisions import Question
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.operations import Caller
from pgfs.model.policy import Action, Assessment, Policy, Risk, Rule
from pgfs.model.steps import Decision
from pgfs.policy.bounds import Bounds
from pgfs.policy.redaction import digest, redact, redact_json, secret_values
from pgfs.policy.risk_rules import assess
from pgfs.util import loose_json

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2
_LONGEST_LABEL = 256
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_AT_ONCE_CHARACTERS = 4096


class Waiter(Protocol):
    """Whoever asked for the step. notify() raises ConnectionError once that has gone."""

    async def notify(self, text: str, holds: bool = False) -> None: ...


class PolicySource(Protocol):
    @property
    def policy(self) -> Policy: ...
    @property
    def pauses(self) -> Mapping[str | None, int]: ...
    async def supervisors(self) -> list[UUID]: ...


class Saver(Protocol):
    async def take(self, why: str, risk: Risk, caller: Caller) -> str: ...


class SnapshotTaker(Protocol):
    @property
    def is_busy(self) -> bool: ...
    async def take(self, environment: Mapping[str, str]) -> list[str]: ...


@dataclass
class ProposedStep:
    """A step that has not been admitted yet."""

    action: Action
    caller: Caller
    """Its `step` is the step that this one is nested in."""
    environment: Mapping[str, str]
    labels: dict[str, str | None] = field(default_factory=dict)
    """More columns of the journal."""
    prompt: str | None = None
    is_approved: bool = False
    size: int = 0
    """Of the request, in bytes. A large one is assessed in a thread."""
    namer: str | None = None
    """The agent that asks, if it has given the step an actor other than itself."""
    turn: int | None = None
    may_start_task: bool = False
    """For a step without a hook at its prompt."""
    failures: list[str] = field(default_factory=list)
    """Of the snapshots before it."""

    @classmethod
    def of(cls, request: protocol.Begin, size: int) -> Self:
        action = Action(request.caller.actor, request.tool, request.command, loose_json.parse(request.arguments))
        return cls(
            action, request.caller, request.environment, request.labels, request.prompt, request.is_approved, size,
            request.namer, may_start_task=not request.caller.step and (request.tool == "run" or bool(request.prompt)),
        )  # fmt: skip


@dataclass
class AdmittedStep:
    step: int | None
    """None if the database is away."""
    summary: str
    secrets: list[str]
    outside: list[Rule]

    def redacted(self, result: object) -> str | None:
        """The step's result, as the journal may hold it."""
        if result is not None and not isinstance(result, str):
            result = json.dumps(redact_json(result, self.secrets), ensure_ascii=False)
        return redact(result, self.secrets) if isinstance(result, str) and result else None

    def effects(self, status: str, has_run: bool) -> list[tuple[str, str | None]]:
        """The description and the inverse of each effect outside the tree that the policy's rules imply."""
        # After a failure an inverse might undo what an earlier step did.
        rules = [rule for rule in self.outside if rule.inverse and status == "done"]
        found = rules or self.outside[:has_run]
        return [(f"{rule.name}: {self.summary[:200]}", rule.inverse if rules else None) for rule in found]


class Admission:
    def __init__(
        self,
        branch: Branch,
        mount: str,
        queries: BackgroundQueries,
        guard_service: PolicySource,
        automatic: Saver,
        snapshots: SnapshotTaker,
    ) -> None:
        self._branch, self._queries, self._database = branch, queries, queries.database
        self._mount = mount
        self._guard_service, self._automatic, self._snapshots = guard_service, automatic, snapshots

    async def admit(self, proposed: ProposedStep, client: Waiter, needs_journal: bool) -> AdmittedStep:
        """Returns once the step may run, or raises RefusedError.

        During an outage the last known policy decides, and the step runs without a journal entry. With `needs_journal`
        it fails instead.
        """
        outage: UnavailableError | None = None
        try:
            supervisors = await self._guard_service.supervisors()
        except UnavailableError as error:
            supervisors, outage = [], error
        policy, caller = self._guard_service.policy, proposed.caller
        if proposed.size > _AT_ONCE_CHARACTERS:
            assessment, columns, admitted = await trio.to_thread.run_sync(_examine, policy, proposed)
        else:
            assessment, columns, admitted = _examine(policy, proposed)
        objection = _objection(policy, proposed, assessment)
        if (namer := proposed.namer) and policy.binds(Caller(namer, is_agent=True)):
            if namer in self._guard_service.pauses or Bounds(policy).has_scope(namer):
                objection = f"{namer} has a scope or is paused, so it may not act as another actor"
            elif policy.unreadable and not policy.binds(caller):
                objection = f"{namer} may not act as a person, who could read the unreadable paths"
        is_paused = caller.actor in self._guard_service.pauses
        must_wait = is_paused or (assessment.risk == "critical" and not proposed.is_approved)
        is_plain = not (objection or must_wait or supervisors or assessment.risk in ("high", "critical"))
        # An agent gives up on the hook at its prompt if the snapshot takes long, so the next step waits for that.
        needs_snapshot = assessment.uses_database or proposed.may_start_task or self._snapshots.is_busy
        if is_plain and needs_snapshot and not outage:
            objection = await self._take_snapshots(proposed, client)
            is_plain = not objection
        if objection or must_wait:
            await client.notify("", holds=True)
        columns |= {"status": "running" if is_plain else "waiting", "started_at": datetime.now(UTC)}
        columns["mount"] = self._mount
        try:
            if outage:
                raise outage
            step = admitted.step = await self._queries.query(
                lambda: steps.add(self._database, self._branch, columns, admitted.summary), is_idempotent=False
            )
        except UnavailableError as error:
            if objection or must_wait or (policy.fail_closed and not needs_journal):
                cause = objection or f"it cannot be logged or approved. {error.cause[:-1]}"
                raise RefusedError(f"pgfs refuses this: {cause}.", "pgfs status") from None
            if needs_journal:
                raise
            return admitted
        if not is_plain:
            question = Question("step", admitted.summary, _rule_name(assessment), assessment.risk)
            await self._pass(
                replace(caller, step=step), question, objection, supervisors, proposed, client, needs_snapshot
            )
        return admitted

    async def _take_snapshots(self, proposed: ProposedStep, client: Waiter) -> str | None:
        """Returns the policy's objection to the step, if a snapshot fails."""
        policy, proposed.failures = self._guard_service.policy, await self._snapshots.take(proposed.environment)
        if proposed.failures and policy.fail_closed and policy.binds(proposed.caller):
            return f"fail_closed is set. {' '.join(proposed.failures).rstrip('.')}"
        for failure in proposed.failures:
            await client.notify(f"warning: {failure}")
        return None

    async def _pass(
        self,
        caller: Caller,
        question: Question,
        objection: str | None,
        supervisors: list[UUID],
        proposed: ProposedStep,
        client: Waiter,
        needs_snapshot: bool,
    ) -> None:
        """Refuses the step, or waits for each decision that it needs. Then takes a savepoint if the step is risky."""
        step, database, branch = caller.step, self._database, self._branch
        assert step
        try:
            await self._refuse_for(objection, caller, question)
            await self._await_supervisors(caller, question, supervisors, client)
            await self._await_release(caller, client)
            if question.risk == "critical" and not proposed.is_approved:
                await self._await_approval(caller, question, client)
            if needs_snapshot or question.risk in ("high", "critical"):
                await self._refuse_for(await self._take_snapshots(proposed, client), caller, question)
        except (RefusedError, UnavailableError, ConnectionError) as error:
            is_gone, at = isinstance(error, ConnectionError), datetime.now(UTC)
            status, cause = "interrupted" if is_gone else "refused", None if is_gone else error.args[0]
            await self._queries.start_and_wait(
                lambda: self._queries.until_answered(
                    lambda: steps.finish(database, branch, step, status, None, cause, at)
                )
            )
            raise (
                error
                if isinstance(error, RefusedError)
                else RefusedError(cause or "The client has disconnected.", "pgfs status")
            ) from None
        saved: list[str] = []

        async def save() -> None:
            saved.append(await self._automatic.take(f"before step {step}: {question.action[:200]}", "high", caller))

        async def start() -> None:
            at = datetime.now(UTC)
            await self._queries.until_answered(lambda: steps.start(database, branch, step, next(iter(saved), None), at))
            await self._queries.until_answered(lambda: decisions.log(database, branch, caller, question, "allowed"))

        if question.risk in ("high", "critical"):
            await self._queries.start_and_wait(save)
        await self._queries.start_and_wait(start)

    async def _refuse_for(self, objection: str | None, caller: Caller, question: Question) -> None:
        if objection:
            await self._log(caller, question._replace(reason=objection), "refused")
            raise RefusedError(f"The policy refuses this: {objection}.", "pgfs policy show")

    async def _await_supervisors(self, caller: Caller, step: Question, supervisors: list[UUID], client: Waiter) -> None:
        policy = self._guard_service.policy
        question = step._replace(kind="supervision", seconds=policy.approval_timeout)
        asked = [await self._log(caller, question._replace(supervisor=each), "waiting") for each in supervisors]
        for answer in await self._await(asked, client):
            if answer.verdict == "refused":
                raise RefusedError(f"A supervisor vetoed this: {answer.reason}.", "try another way")
            if answer.verdict == "timed out" or (answer.verdict == "abandoned" and policy.fail_closed):
                raise RefusedError("A supervisor did not answer, so this is refused.", "try again later")

    async def _await_release(self, caller: Caller, client: Waiter) -> None:
        if number := self._guard_service.pauses.get(caller.actor):
            await client.notify(f"{caller.actor} deleted in bulk, and is paused until: pgfs approve {number}")
            with trio.move_on_after(self._guard_service.policy.approval_timeout):
                while caller.actor in self._guard_service.pauses:
                    await trio.sleep(_LONGEST_PAUSE)
                    await client.notify("")
                return
            question = Question("step", "begin a step", "it is paused")
            await self._log(caller, question, "refused")
            raise RefusedError(
                f"{caller.actor} deleted in bulk, and is paused.", f"a person runs: pgfs approve {number}"
            )

    async def _await_approval(self, caller: Caller, step: Question, client: Waiter) -> None:
        seconds = self._guard_service.policy.approval_timeout
        number = await self._log(caller, step._replace(kind="approval", seconds=seconds), "waiting")
        await client.notify(
            f"This is critical ({step.reason}), and waits up to {seconds:g} s for: pgfs approve {number}"
        )
        (answer,) = await self._await([number], client)
        if answer.verdict == "refused":
            raise RefusedError(f"{answer.decided_by} did not approve this ({answer.reason}).", "do not try another way")
        if answer.verdict == "abandoned":
            raise RefusedError("The request for approval was dropped before anyone answered it.", "try again")
        if answer.verdict != "approved":
            raise RefusedError(
                f"This is critical ({step.reason}), and nobody approved it within {seconds:g} s.",
                "ask a person to watch pgfs approvals, and try again; do not try another way",
            )

    async def _await(self, numbers: Sequence[int], client: Waiter) -> list[Decision]:
        pause, workspace = _SHORTEST_PAUSE, self._branch.workspace_id
        while numbers:
            await trio.sleep(pause)
            await client.notify("")
            answers = await self._queries.query(lambda: decisions.numbered(self._database, workspace, numbers))
            if all(answer.verdict != "waiting" for answer in answers):
                return answers
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return []

    async def _log(self, caller: Caller, question: Question, verdict: str) -> int:
        return await self._queries.query(
            lambda: decisions.log(self._database, self._branch, caller, question, verdict), is_idempotent=False
        )


def _examine(policy: Policy, proposed: ProposedStep) -> tuple[Assessment, dict[str, object], AdmittedStep]:
    action, environment = proposed.action, proposed.environment
    assessment, secrets = assess(policy, action), secret_values(environment)
    command = action.command and redact(action.command, secrets)
    trace = _TRACEPARENT.match(environment.get("TRACEPARENT", ""))
    labels = {
        "tool": action.tool, "model": environment.get("PGFS_MODEL"),
        "trace_id": environment.get("PGFS_TRACE_ID") or (trace and trace[1]),
    } | {name: label for name, label in proposed.labels.items() if label}  # fmt: skip
    columns: dict[str, object] = {name: paths.storable(text[:_LONGEST_LABEL]) for name, text in labels.items() if text}
    columns |= {
        "parent": proposed.caller.step, "actor": action.actor, "command": command,
        "arguments": redact_json(action.arguments, secrets), "arguments_hash": digest(action.arguments),
        "prompt": proposed.prompt and redact(proposed.prompt, secrets),
        "risk": assessment.risk, "rule": _rule_name(assessment), "turn": proposed.turn,
    }  # fmt: skip
    summary = command or redact(" ".join([action.tool, *action.paths]), secrets)
    return (
        assessment,
        columns,
        AdmittedStep(None, summary, secrets, [rule for rule in assessment.rules if rule.outside]),
    )


def _objection(policy: Policy, proposed: ProposedStep, assessment: Assessment) -> str | None:
    for rule in assessment.rules:
        if rule.refuse:
            return f'rule "{rule.name}" forbids it'
    if policy.binds(proposed.caller) and proposed.action.paths:
        bounds = Bounds(policy)
        return next(filter(None, (bounds.objection(proposed.caller.actor, p) for p in proposed.action.paths)), None)
    return None


def _rule_name(assessment: Assessment) -> str | None:
    return next((rule.name for rule in assessment.rules if rule.risk == assessment.risk), None)
