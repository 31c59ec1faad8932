"""Begins, ends and lists steps, and records their effects outside the tree."""

import contextlib
import heapq
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from pgfs.api import identity
from pgfs.api.arguments import checked_limit, checked_steps
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError, UnavailableError, UsageError
from pgfs.model import paths
from pgfs.model.changes import Effect
from pgfs.model.operations import Caller
from pgfs.model.steps import Read, Step

if TYPE_CHECKING:  # it imports asyncpg, which is slow
    from pgfs.api.history import History

Notify = Callable[[str], None]
T = TypeVar("T")

_LONGEST_EFFECT = 16 << 10
_LONGEST_RESULT = 1 << 20
_CATCHING_UP_SECONDS = 5
_FEED_SECONDS, _OUTAGE_SECONDS = 0.1, 60


class SomeReads(NamedTuple):
    """The files that a step and the steps inside it read, in brief."""

    total: int
    secrets: list[str]
    paths: list[str]
    """The first few, with git's own files last."""


class StepKeeper(Protocol):
    """The branch's daemon, or an UnmountedStep."""

    def ask(self, request: protocol.Request, answer: type[T], notify: Notify | None = None) -> T: ...


class OpenStep:
    """A step that is running. Set `result` to record its outcome in the journal."""

    def __init__(self, daemon: StepKeeper, request: protocol.Begin, notify: Notify | None = None) -> None:
        """Returns when the policy and any supervisors let the step run."""
        self._daemon, self._directory = daemon, request.directory
        self.number: int = daemon.ask(request, int, notify)
        self.result: object = None
        """Stored in the journal when the step ends: text, or a value that JSON can hold."""
        self._caller = replace(request.caller, step=self.number)

    def effect(self, description: str, inverse: str | None = None) -> Effect:
        """Records something that the step did outside the tree, and the shell command that undoes it."""
        return _add_effect(self._daemon, self.number, description, inverse, self._directory)

    def _end(self, status: str, exit_status: int | None = None, has_run: bool = True, ends_task: bool = False) -> None:
        result = self.result if self.result is None or isinstance(self.result, str) else _json_text(self.result)
        text = result and paths.storable(result[:_LONGEST_RESULT])
        request = protocol.End(self.number, self._caller.actor, status, exit_status, text, has_run, ends_task)
        with contextlib.suppress(PgfsError):  # the mount is gone; the next one marks the step as interrupted
            self._daemon.ask(request, type(None))


def begin_request(
    caller: Caller,
    tool: str,
    command: str | None,
    arguments: object,
    directory: str,
    environment: Mapping[str, str],
) -> protocol.Begin:
    variables = {paths.storable(name): paths.storable(value) for name, value in environment.items()}
    script, text = command and paths.storable(command), _json_text(arguments)
    if len(text) + len(script or "") > protocol.MAX_REQUEST_BYTES // 2:
        raise UsageError(f"A step's arguments may have at most {protocol.MAX_REQUEST_BYTES >> 21} MiB.", "give fewer")
    own = identity.caller()
    namer = own.actor if own.is_agent and own.actor != caller.actor else None
    return protocol.Begin(caller, paths.storable(tool), script, text, directory, variables, namer=namer)


@contextlib.contextmanager
def step(
    workspace: WorkspaceHandle,
    tool: str,
    arguments: object = None,
    *,
    command: str | None = None,
    actor: str | None = None,
    session: str | None = None,
    prompt: str | None = None,
    model: str | None = None,
    trace_id: str | None = None,
) -> Iterator[OpenStep]:
    """Records the block as one step, with the writes of this process and of all the processes that it starts.

    Raises RefusedError if the policy or a supervisor does not let the step run. The policy judges `command`, if it is
    given.
    """
    labels = {"session": session, "model": model, "trace_id": trace_id}
    opened = begin_here(workspace, tool, arguments, command, actor, prompt, labels, threading.get_native_id())
    with inside(workspace, opened):
        try:
            yield opened
        except BaseException as error:
            end_here(opened, error)
            raise
    end_here(opened, None)


def begin_here(
    workspace: WorkspaceHandle,
    tool: str,
    arguments: object,
    command: str | None,
    actor: str | None,
    prompt: str | None,
    labels: Mapping[str, str | None],
    thread: int | None,
) -> OpenStep:
    daemon, caller = _keeper(workspace), identity.acting_as(workspace.caller(), actor)
    request = replace(
        begin_request(caller, tool, command, arguments, workspace.path("."), os.environ),
        labels={name: label and paths.storable(label) for name, label in labels.items()},
        prompt=prompt and paths.storable(prompt), in_process=True, thread=thread,
    )  # fmt: skip
    return OpenStep(daemon, request)


def inside(workspace: WorkspaceHandle, opened: OpenStep) -> contextlib.AbstractContextManager[None]:
    """Within the block, this thread's or task's calls of pgfs belong to the step."""
    return identity.in_step(workspace.branch, opened._caller)


def end_here(opened: OpenStep, error: BaseException | None) -> None:
    if isinstance(error, Exception) and opened.result is None:
        opened.result = f"{type(error).__name__}: {error}"
    opened._end("done" if error is None else "failed" if isinstance(error, Exception) else "interrupted")


def steps(history: "History", *numbers: int, actor: str | None = None, limit: int | None = None) -> list[Step]:
    """The steps with these numbers, from any branch, or else this branch's latest. Oldest first."""
    from pgfs.history.journal import steps

    connection, branch = history.connection, history.branch
    if numbers:
        return connection.call(steps.numbered(connection.database, branch.workspace_id, checked_steps(numbers)))
    wanted = None if actor is None else paths.storable(actor)
    return connection.call(steps.latest(connection.database, branch, wanted, checked_limit(limit)))


def reads(history: "History", *numbers: int, only_secrets: bool = False) -> Iterator[Read]:
    """The files that these steps, and the steps inside them, opened for reading. In the order of steps and paths.

    For a step that is still running, these are its reads so far.
    """
    from pgfs.api.history import catch_up
    from pgfs.history.journal import reads, steps

    call, database, workspace = history.connection.call, history.connection.database, history.branch.workspace_id
    if not numbers:
        raise UsageError("Reads are listed for steps, and none was given.", "give a number from pgfs steps")
    catch_up(history.connection, workspace, _CATCHING_UP_SECONDS)
    found = call(steps.numbered(database, workspace, checked_steps(numbers)))
    family = call(steps.family(database, workspace, [step.step for step in found]))
    return call(reads.of_steps(database, workspace, family, only_secrets))


def some_reads(history: "History", number: int, limit: int) -> SomeReads:
    secret = {read.path: read.secret for read in reads(history, number)}
    secrets = sorted(path for path, is_secret in secret.items() if is_secret)
    return SomeReads(len(secret), secrets, heapq.nsmallest(limit, secret, key=lambda path: ("/.git/" in path, path)))


def feed(history: "History", after: int | None = None, all_branches: bool = False) -> Iterator[list[Step]]:
    """Yields lists of steps that are new or have a new status, without end. After a poll without news, the list is
    empty.
    """
    from pgfs.history.journal import steps

    database, call, branch = history.connection.database, history.connection.call, history.branch
    first = call(steps.last_number(database, branch.workspace_id)) if after is None else after
    unfinished = call(steps.unfinished(database, branch.workspace_id))

    def pages(last: int, statuses: dict[int, str]) -> Iterator[list[Step]]:
        answered = time.monotonic()
        while True:
            try:
                found, answered = call(steps.after(database, branch, last, statuses, all_branches)), time.monotonic()
            except UnavailableError:
                if time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise
                found = []
            fresh = [each for each in found if each.step > last or statuses[each.step] != each.status]
            last = max([last, *(each.step for each in found)])
            statuses = {each.step: each.status for each in found if not each.ended_at} if found else statuses
            yield fresh
            time.sleep(0 if fresh else _FEED_SECONDS)

    return pages(first, unfinished)


def add_effect(
    workspace: WorkspaceHandle, description: str, inverse: str | None = None, *, step: int | None = None
) -> Effect:
    """Records something that a step did outside the tree. By default, that is the step that this process belongs to."""
    caller = workspace.caller()
    if step is not None:
        from pgfs.api import policy_checks

        (found,) = steps(workspace.history(), step)
        if found.actor != caller.actor:
            policy_checks.require(workspace, "take-back-others", f"add an effect to step {step} of {found.actor}")
    elif caller.step is None:
        raise UsageError("This process is not a part of a step.", "run it with pgfs run, or name one with --step")
    return _add_effect(_keeper(workspace), step or caller.step or 0, description, inverse, workspace.path("."))


def effects(history: "History") -> list[Effect]:
    """The effects of this branch's steps, oldest first."""
    from pgfs.history.journal import effects

    return history.connection.call(effects.of_branch(history.connection.database, history.branch))


def by_number(history: "History", numbers: Iterable[int | None]) -> dict[int, Step]:
    """Those of the steps that are still in the journal."""
    from pgfs.history.journal import steps as journal

    connection, wanted = history.connection, list({number for number in numbers if number})
    return connection.call(journal.by_number(connection.database, history.branch.workspace_id, wanted))


def effects_within(history: "History", step: int) -> list[Effect]:
    """The effects of a step on any branch, and of all the steps that began inside it."""
    from pgfs.history.journal import effects
    from pgfs.history.journal.steps import family

    call, database, workspace = history.connection.call, history.connection.database, history.branch.workspace_id
    return call(effects.of_steps(database, workspace, call(family(database, workspace, [step]))))


def require_effect(description: str, inverse: str | None) -> None:
    for text in (description, *([] if inverse is None else [inverse])):
        if not text.strip() or len(text) > _LONGEST_EFFECT or paths.storable(text) != text:
            raise UsageError(
                f"An effect and its inverse are UTF-8 text of 1 to {_LONGEST_EFFECT:,} characters.",
                "put a long command in a script",
            )


def _add_effect(daemon: StepKeeper, step: int, description: str, inverse: str | None, directory: str) -> Effect:
    require_effect(description, inverse)
    return daemon.ask(protocol.AddEffect(step, description, inverse, directory), Effect)


def _keeper(workspace: WorkspaceHandle) -> StepKeeper:
    workspace.require_writable()
    if daemon := workspace.daemon():
        return daemon
    from pgfs.api.steps.unmounted_steps import UnmountedStep

    return UnmountedStep(workspace)


def _json_text(value: object) -> str:
    try:
        return json.dumps(value, default=repr)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"A step's arguments and result must be JSON: {error}.", "give simpler values") from None
