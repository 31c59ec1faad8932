"""Keeps a step of a branch that is not mounted here. It answers the requests that the branch's daemon would answer."""

import asyncio
import contextlib
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypeVar

import trio

from pgfs.api.attached import triggers
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.control import protocol
from pgfs.daemon.steps.admission import Admission, AdmittedStep, ProposedStep
from pgfs.errors import PgfsError
from pgfs.history import savepoints
from pgfs.history.journal import decisions, effects, policies, steps
from pgfs.model.operations import Caller
from pgfs.model.policy import Policy, Risk
from pgfs.policy.redaction import redact
from pgfs.store import workspaces
from pgfs.store.log import leases, writers
from pgfs.store.trees import Trees

T = TypeVar("T")


class _SnapshotTaker:
    is_busy = False

    def __init__(self, workspace: WorkspaceHandle) -> None:
        self._workspace = workspace

    async def take(self, environment: Mapping[str, str]) -> list[str]:
        return await trio.to_thread.run_sync(triggers.take_snapshots, self._workspace)


class UnmountedStep:
    """While its step runs, this process is a member of the branch. So others can tell that the step is alive."""

    def __init__(self, workspace: WorkspaceHandle) -> None:
        self._connection, self._branch = workspace.connection, workspace.branch
        self._database, self._member = workspace.connection.database, uuid.uuid4()
        self._is_abandoned, self._snapshots = threading.Event(), _SnapshotTaker(workspace)
        self.policy = Policy()
        self.pauses: dict[str | None, int] = {}

    def ask(self, request: protocol.Request, answer: type[T], notify: Callable[[str], None] | None = None) -> T:
        result: Any = None
        match request:
            case protocol.Begin():
                result = self._begin(request)
            case protocol.End():
                self._end(request)
            case protocol.AddEffect():
                result = self._connection.call(
                    effects.add(
                        self._database, self._branch.workspace_id, request.step, redact(request.description),
                        request.inverse, request.directory,
                    )
                )  # fmt: skip
            case _:
                raise AssertionError(request)
        return result  # type: ignore[no-any-return]

    def _begin(self, request: protocol.Begin) -> int | None:
        self._directory, place = request.directory, writers.on_this_machine("a step without a mount")
        membership = leases.Membership(
            self._database, self._branch, self._member, place, self._member.hex, writes=False
        )
        self._connection.call(steps.abandon(self._database, self._branch, self._member, ()))
        self._connection.call(membership.join())
        self._beating = self._connection.start(_keep_beating(membership))
        # Admission runs on trio, and the caller's thread may be running an event loop already.
        with ThreadPoolExecutor(1) as thread:
            admitting = thread.submit(trio.run, self._admit, ProposedStep.of(request, 0))
            try:
                self._admitted = admitting.result()
            except BaseException:
                self._is_abandoned.set()
                try:
                    if admitting.exception() is None and (step := admitting.result().step):
                        self._connection.call(self._finish(step, "interrupted", None))
                finally:
                    self._leave()
                raise
        return self._admitted.step

    async def _admit(self, proposed: ProposedStep) -> AdmittedStep:
        async with trio.open_nursery() as nursery:
            self._queries = BackgroundQueries(self._connection.bridge, self._database, nursery)
            admission = Admission(self._branch, self._member.hex, self._queries, self, self, self._snapshots)
            try:
                return await admission.admit(proposed, self, needs_journal=True)
            except PgfsError as error:
                failure = error  # or the nursery would wrap it in a group
            finally:
                nursery.cancel_scope.cancel()
        raise failure

    def _end(self, request: protocol.End) -> None:
        call, admitted = self._connection.call, self._admitted
        try:
            call(self._finish(request.step, request.status, admitted.redacted(request.result)))
            for description, inverse in admitted.effects(request.status, has_run=True):
                self.ask(protocol.AddEffect(request.step, description, inverse, self._directory), object)
        finally:
            self._leave()

    async def _finish(self, step: int, status: str, result: str | None) -> None:
        # A write that is dated after the step's end counts as late.
        at = max(datetime.now(UTC), (await workspaces.head(self._database, self._branch)).at)
        await steps.finish(self._database, self._branch, step, status, None, result, at)

    def _leave(self) -> None:
        self._beating.cancel()
        with contextlib.suppress(PgfsError):  # the row expires by itself
            self._connection.call(leases.leave(self._database, self._branch.workspace_id, self._member, writes=False))

    # What Admission needs of a mount

    async def supervisors(self) -> list[uuid.UUID]:
        database, branch = self._database, self._branch
        self.policy = (await self._queries.query(lambda: policies.in_force(database, branch.workspace_id))).policy
        self.pauses = await self._queries.query(lambda: decisions.pauses(database, branch))
        return (await self._queries.query(lambda: policies.overseers(database, branch)))[1]

    async def notify(self, text: str, holds: bool = False) -> None:
        if self._is_abandoned.is_set():
            raise ConnectionError
        if self.pauses:
            self.pauses = await self._queries.query(lambda: decisions.pauses(self._database, self._branch))

    async def take(self, why: str, risk: Risk, caller: Caller) -> str:
        async def save() -> str:
            database, branch = self._database, self._branch
            view = await Trees(database, branch.workspace_id).view((await workspaces.head(database, branch)).version)
            return await savepoints.ensure(database, branch, view, savepoints.AutomaticReason(why, risk, caller.actor))

        return await self._queries.run_once(save)


async def _keep_beating(membership: leases.Membership) -> None:
    while True:
        await asyncio.sleep(leases.BEAT_SECONDS)
        with contextlib.suppress(PgfsError):
            await membership.beat()
