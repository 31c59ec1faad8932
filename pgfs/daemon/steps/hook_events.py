"""Turns the events that an agent's hooks send into steps and automatic savepoints."""

import hashlib
import logging
import os
import posixpath
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
import trio

from pgfs import processes
from pgfs.agents import events, sessions, vendors
from pgfs.agents.attribution import Attribution
from pgfs.agents.duplicate_events import DuplicateEvents
from pgfs.agents.events import HookEvent, OversizedError, UnreadableError
from pgfs.agents.step_hosts import AgentSession, Call, StepHost, squeezed
from pgfs.daemon import registry
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.registry import Record
from pgfs.daemon.steps.admission import Admission, ProposedStep
from pgfs.daemon.steps.agent_notices import AgentNotices
from pgfs.daemon.steps.automatic_savepoints import AutomaticSavepoints
from pgfs.daemon.steps.database_snapshots import DatabaseSnapshots
from pgfs.daemon.steps.guard_service import GuardService
from pgfs.daemon.steps.running_steps import RunningSteps
from pgfs.daemon.steps.step_recovery import RunningStep
from pgfs.errors import PgfsError, RefusedError, UnavailableError
from pgfs.history import attachments
from pgfs.history.journal import steps
from pgfs.model import paths
from pgfs.model.limits import MAX_PATH_BYTES
from pgfs.model.operations import Caller
from pgfs.model.policy import Action
from pgfs.policy.redaction import digest, redact, secret_values
from pgfs.processes import ProcessInfo
from pgfs.util.text import hinted

log = logging.getLogger(__name__)

_TRANSCRIPT_TAIL = 1 << 20
_REMEMBERED_SESSIONS = 100
_LONGEST_PATH = MAX_PATH_BYTES + 4096
_UNPROTECTED = "Tell the user: pgfs may be unable to take back your changes to that database."


class _ReceivedEvent(NamedTuple):
    event: HookEvent
    environment: dict[str, str]
    lineage: list[ProcessInfo]
    """The agent's process and its ancestors."""
    directory: bytes
    files: list[bytes | None]
    """The paths in the tree that the tool will write. None stands for a path outside the mount."""
    size: int
    checksum: bytes
    subjects: tuple[bytes, ...]
    """The paths in the tree that the tool's arguments name."""


class HookEvents:
    def __init__(
        self,
        record: Record,
        queries: BackgroundQueries,
        attribution: Attribution,
        guard_service: GuardService,
        admission: Admission,
        running: RunningSteps,
        automatic: AutomaticSavepoints,
        snapshots: DatabaseSnapshots,
    ) -> None:
        self._snapshots = snapshots
        self._branch, self._key = record.branch, record.key
        self._queries, self._attribution, self._guard_service = queries, attribution, guard_service
        self._admission, self._running, self._automatic = admission, running, automatic
        self._remembered: sessions.Agent | None = None
        self._duplicates = DuplicateEvents()
        self._notices = AgentNotices(record.branch, queries)

    async def answer(self, request: protocol.Hook, client: Client) -> str:
        """Returns what the hook is to print. Keep-alives make the hook wait meanwhile; each wait here has a timeout."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.show_life)
            try:
                return await self._answer(request, client)
            except (PgfsError, ConnectionError) as error:
                failure = error  # raised inside the nursery, it would become an ExceptionGroup
            finally:
                nursery.cancel_scope.cancel()
        raise failure

    async def _answer(self, request: protocol.Hook, client: Client) -> str:
        raw, request = b"", msgspec.structs.replace(request, agent=vendors.named(request.agent).name)
        try:
            if request.size > protocol.MAX_EVENT_BYTES:
                raise OversizedError(f"it has more than {protocol.MAX_EVENT_BYTES >> 20} MiB")
            raw = await client.receive(request.size)
            received = await trio.to_thread.run_sync(_interpret, request, raw, client.pid)
        except UnreadableError as error:
            if request.is_before and (isinstance(error, OversizedError) or await self._fails_closed()):
                return await self._refuse_unread(request, request.agent, raw, client, error)
            raise
        if client.is_confined:  # the transcript's path is one in the sandbox, and on the host it could lead to a secret
            received = received._replace(event=msgspec.structs.replace(received.event, transcript=None))
        event = received.event
        try:
            if request.is_before:
                events.require_call(event)
        except UnreadableError as error:
            if await self._fails_closed():
                return await self._refuse_unread(request, event.agent, raw, client, error)
        turn = (received.lineage[0].birth, event.session)
        subject = (*turn, _call_id(event), event.timestamp) if event.kind in ("before", "after") else turn
        if event.kind == "before":  # after a tool call, an identical prompt or stop is a new event
            self._duplicates.forget(turn)
        note = ""

        async def act() -> str:
            """A duplicate shares a denial but not a note, which the model would read twice."""
            nonlocal note
            try:
                note = await self._act(request, received, client)
            except RefusedError as error:
                return events.denial(event.agent, hinted(error.cause, error.hint))
            return ""

        return await self._duplicates.once(subject, received.checksum, act) or note

    async def _fails_closed(self) -> bool:
        with suppress(UnavailableError):
            await self._guard_service.supervisors()  # which brings the policy up to date
        return self._guard_service.policy.fail_closed

    async def _act(self, request: protocol.Hook, received: _ReceivedEvent, client: Client) -> str:
        """Returns any note for the model. Raises RefusedError to deny a call."""
        event, host = (
            received.event,
            self._attribution.host(received.lineage, sessions.named_actor(received.environment)),
        )
        if event.delegate:  # the session that it names may be another subagent
            event.session = next((c.session for c in host.calls if c.delegate == event.session), None) or event.session
        session = self._session(host, event)
        self._running.saved.note_host(host)
        step, failures = None, list[str]()
        if event.kind == "before" and not self._is_judged_already(request):
            step = await self._begin(received, host, session, client, failures)
        elif event.kind == "after":
            await self._end(host, event)
        elif event.kind == "batch":
            for running, call in self._running.of_host(host):
                if call.id in event.calls and not call.closed:
                    await self._running.end(running, "refused", result="The agent did not run it.", has_run=False)
        elif event.kind in ("prompt", "stop", "end"):
            failures = await self._end_task(received, host, session)
        return await self._news(event, host, session, step, failures)

    async def _news(
        self, event: HookEvent, host: StepHost, session: AgentSession, step: int | None, failures: list[str]
    ) -> str:
        """A subagent would keep the news to itself."""
        may_tell = event.name in vendors.named(event.agent).takes_notes_at and not event.delegate
        if not (step if event.kind == "before" else may_tell):  # a call without a step means an outage
            return ""
        text = await self._notices.take(event.session, session, step, may_tell)
        self._running.saved.note_host(host)
        if failures and may_tell:
            text = "\n".join(filter(None, (text, *(f"pgfs: {failure}" for failure in failures), _UNPROTECTED)))
        return events.context(event, text) if text else ""

    async def _refuse_unread(
        self, request: protocol.Hook, agent: str, raw: bytes, client: Client, error: UnreadableError
    ) -> str:
        """Denies a call whose event cannot be read, since any rule of the policy might have forbidden it."""
        lineage = await trio.to_thread.run_sync(_agent_lineage, client.pid, request.agent)
        birth = lineage[0].birth if lineage else None

        async def refuse() -> str:
            host = self._attribution.hosts.get(birth) if birth else None
            caller = Caller(host.actor if host else None, pid=client.pid, is_agent=True)
            self._guard_service.note_refusal(caller, "call a tool", error.flaw, "step")
            return events.denial(agent, hinted(error.cause, error.hint))

        return await self._duplicates.once((birth, request.size, hash(raw)), error.flaw, refuse)

    def _is_judged_already(self, request: protocol.Hook) -> bool:
        """Whether a mount of another branch of this workspace, and so with the same policy, has had the event."""
        records = filter(None, map(registry.read, request.asked.split()))
        return any(record.branch.workspace_key == self._branch.workspace_key for record in records)

    def _session(self, host: StepHost, event: HookEvent) -> AgentSession:
        if host.agent != event.agent:
            host.agent = event.agent
            self._attribution.generation += 1
        if not (session := host.sessions.pop(event.session, None)):
            with _unless_unwritable():
                sessions.note_mount(event.session, self._key)
        session = session or AgentSession(host.named_actor or sessions.actor_of(event.agent, event.session))
        host.sessions = dict(list(host.sessions.items())[-_REMEMBERED_SESSIONS:]) | {event.session: session}
        session.model = event.model or session.model
        if event.kind in ("prompt", "before", "stop", "end"):
            session.is_at_work = event.kind in ("prompt", "before")
        known = sessions.Agent(host.birth, host.actor, {name: each.actor for name, each in host.sessions.items()})
        if known != self._remembered:
            with _unless_unwritable():
                sessions.remember(known)
                self._remembered = known
        return session

    async def _begin(
        self, received: _ReceivedEvent, host: StepHost, session: AgentSession, client: Client, failures: list[str]
    ) -> int | None:
        """Adds the snapshots that failed to `failures`."""
        event, files = received.event, tuple(filter(None, received.files))
        calls = self._running.of_host(host)
        if event.call and any(call.id == event.call for _, call in calls):
            return None  # a duplicate that a slow hook of the user's own has delayed
        for running, call in calls:
            if not call.closed and _is_superseded(host, call, event, files):
                await self._running.end(running, "interrupted")
        outer = next((call.step for _, call in calls if event.outer_call and call.id == event.outer_call), None)
        parent = outer or sessions.named_step(received.environment, self._branch.workspace_uuid)
        action = Action(
            session.actor, event.tool, event.command, event.arguments, tuple(map(paths.as_text, files)),
            None in received.files,
        )  # fmt: skip
        labels = {
            "agent": host.agent, "session": event.session, "delegate": event.delegate, "call": event.call,
            "model": session.model,
        }  # fmt: skip
        caller = Caller(session.actor, step=parent, is_agent=True)
        application = ProposedStep(
            action, caller, received.environment, labels, session.prompt, size=received.size, turn=session.turn
        )
        admitted = await self._admission.admit(application, client, needs_journal=False)
        failures += application.failures
        call = Call(
            admitted.step, session.actor, processes.present(), None, event.command and squeezed(event.command), files,
            parent, None, event.session, event.delegate, _call_id(event), event.tool, received.subjects,
        )  # fmt: skip
        self._running.begin(RunningStep(admitted, host.birth, paths.spelled(received.directory), host, call))
        return admitted.step

    async def _end(self, host: StepHost, event: HookEvent) -> None:
        wanted, calls = (event.session, _call_id(event)), self._running.of_host(host, interrupted_too=True)
        if found := [running for running, call in calls if (call.session, call.id) == wanted]:
            # An editing tool's result is the file's old content. History has that already, and it may hold secrets.
            result = None if event.files and event.status == "done" else event.result
            await self._running.end(found[0], event.status, event.exit_status, result, event.status != "refused")
            delegated = [
                c.step for c in host.calls if c.step and event.delegated_to and c.delegate == event.delegated_to
            ]
            if delegated and (step := found[0].admitted.step):
                database, queries = self._queries.database, self._queries
                await queries.start_and_wait(
                    lambda: queries.until_answered(lambda: steps.put_within(database, self._branch, delegated, step))
                )

    async def _end_task(self, received: _ReceivedEvent, host: StepHost, session: AgentSession) -> list[str]:
        """Ends the session's open calls, since agents send no event for an interrupted one, and takes a savepoint.

        A subagent's calls stay open until the session ends, since it may work on in the background. Returns the
        snapshots that failed.
        """
        event, settings, last_prompt = received.event, self._guard_service.policy.savepoints, session.prompt
        for running, call in self._running.of_host(host):
            if call.session == event.session and not call.closed and (event.kind == "end" or not call.delegate):
                await self._running.end(running, "interrupted")
        session.prompt = event.prompt if event.kind == "prompt" else None
        session.turn = secrets.randbits(62) if event.kind == "prompt" else session.turn
        self._running.saved.note_host(host)
        saves = settings.after_task and (last_prompt is not None or event.kind == "stop")
        failures = await self._snapshots.take(received.environment) if saves or event.kind == "prompt" else []
        if saves:
            why = "after a task" + (
                f": {redact(last_prompt, secret_values(received.environment), 200)}" if last_prompt else ""
            )

            async def save() -> None:
                files = {}
                if settings.transcript and event.transcript:
                    files = await trio.to_thread.run_sync(_transcript, event.transcript)
                await self._automatic.take(why, "medium", Caller(session.actor), files=files)

            await self._queries.start_and_wait(save)
        return failures


@contextmanager
def _unless_unwritable() -> Iterator[None]:
    """Only logs a failure to write: a full disk must not keep the policy from judging a call."""
    try:
        yield
    except OSError as error:
        log.warning("could not note an agent's session: %s", error)


def _is_superseded(host: StepHost, call: Call, event: HookEvent, files: tuple[bytes, ...]) -> bool:
    """Whether a new call shows that an open one is over.

    Codex sends no event for a patch that did not apply, and Gemini and Copilot none for a declined call.
    """
    if host.agent == "codex":
        return not set(call.paths).isdisjoint(files)
    return call.id == _call_id(event) and processes.present()[0] - call.opened[0] > processes.TICKS_PER_SECOND


def _call_id(event: HookEvent) -> str:
    return event.call or digest([event.tool, event.arguments])


def _interpret(request: protocol.Hook, raw: bytes, pid: int) -> _ReceivedEvent:
    """Parses the event and inspects its process. Call in a thread, since it may block."""
    event, lineage = events.parse(raw, request.agent, whole=request.is_before), _agent_lineage(pid, request.agent)
    if not lineage:
        raise PgfsError("The hook's process cannot be seen from the mount.", "run the agent where the mount was made")
    if request.agent == "codex" and event.kind == "after" and event.command and event.exit_status is None:
        event.exit_status = _exit_status_in_transcript(event)
        event.status = "failed" if event.exit_status else event.status
    top, root = bytes.fromhex(request.top), bytes.fromhex(request.root)
    directory = _normal(os.fsencode(event.directory) if event.directory else top)

    def in_tree(path: bytes) -> bytes | None:
        path = _normal(posixpath.join(directory, path))
        if not (path + b"/").startswith(top + b"/"):
            path = os.path.realpath(path)
        return (root.rstrip(b"/") + path[len(top) :]) if (path + b"/").startswith(top + b"/") else None

    files = [in_tree(os.fsencode(file)) for file in event.files]
    subjects = tuple(filter(None, (in_tree(os.fsencode(path)) for path in events.subjects(event))))
    checksum = hashlib.sha256(raw).digest()
    return _ReceivedEvent(
        event, processes.environment(pid) or {}, lineage, in_tree(b".") or b"", files, len(raw), checksum, subjects
    )


def _agent_lineage(hook: int, agent: str) -> list[ProcessInfo]:
    lineage = processes.lineage(hook)[1:]
    while len(lineage) > 1 and _runs_hook(processes.arguments(lineage[0].pid), agent):
        del lineage[0]
    return lineage


def _normal(path: bytes) -> bytes:
    """Cuts off overlong paths: no tree holds one, and the work for a path grows with the square of its length."""
    return posixpath.normpath(path)[:_LONGEST_PATH]


def _runs_hook(arguments: list[str], agent: str) -> bool:
    """Whether a process is the launcher, or the shell that the agent started the launcher with."""
    is_launcher = arguments[-2:-1] == [agent] and arguments[-3:-2] and arguments[-3].endswith("/hook")
    command = re.compile(rf"/hook'? {agent} \w+ 2>/dev/null \|\| true")  # which the agent may wrap in more script
    return bool(is_launcher or (arguments and arguments[0].endswith("sh") and any(map(command.search, arguments))))


def _exit_status_in_transcript(event: HookEvent) -> int | None:
    with suppress(OSError), open(event.transcript or "", "rb", opener=_regular) as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TRANSCRIPT_TAIL, 0))
        for line in reversed(file.read(_TRANSCRIPT_TAIL).split(b"\n")):
            if f'"id":"{event.call}"'.encode() in line and (
                match := re.search(rb'(?<!\\)"exit_code":(\d{1,3})\b', line)
            ):
                return int(match[1])
    return None


def _transcript(path: str) -> dict[str, bytes]:
    with suppress(OSError), open(path, "rb", opener=_regular) as file:
        if len(content := file.read(attachments.MAX_BYTES + 1)) <= attachments.MAX_BYTES:
            return {"transcript": content}
    return {}


def _regular(path: str, flags: int) -> int:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FileNotFoundError(path)
    return os.open(path, flags)
