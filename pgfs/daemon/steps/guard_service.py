"""Loads the policy into the vfs's guard, and acts on the refusals and bulk deletions that the guard reports."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from uuid import UUID

import trio

from pgfs.daemon import registry
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.registry import Record
from pgfs.daemon.steps.automatic_savepoints import AutomaticSavepoints
from pgfs.daemon.steps.refusal_log import RefusalLog
from pgfs.errors import PgfsError
from pgfs.history.journal import decisions, policies
from pgfs.history.journal.decisions import Question
from pgfs.model.operations import Caller
from pgfs.model.policy import Policy
from pgfs.vfs.guard import Guard

log = logging.getLogger(__name__)

_PAUSE_CHECK_SECONDS = 0.25


class GuardService:
    def __init__(
        self,
        record: Record,
        guard: Guard,
        queries: BackgroundQueries,
        automatic: AutomaticSavepoints,
        on_bulk_deletion: Callable[[int], Awaitable[object]],
    ) -> None:
        """`on_bulk_deletion` is given the version before the deletion began."""
        self._record, self._branch, self._guard = record, record.branch, guard
        self._queries, self._database, self._automatic = queries, queries.database, automatic
        self._number = -1
        self.note_refusal = RefusalLog(record.branch, queries).note
        self.pauses: dict[str | None, int] = {}
        """For each paused actor, the decision that it waits for."""
        self._on_bulk_deletion = on_bulk_deletion
        guard.on_refusal, guard.on_brake = self.note_refusal, self._brake

    @property
    def policy(self) -> Policy:
        return self._guard.policy

    async def load(self) -> None:
        """Reads the policy, and which actors are paused."""
        self._obey(await self._queries.query(lambda: policies.in_force(self._database, self._branch.workspace_id)))
        known = dict(self.pauses)
        waiting = await self._queries.query(lambda: decisions.pauses(self._database, self._branch))
        for actor in known.keys() - waiting.keys():
            if self.pauses.pop(actor, None):
                self._guard.release(actor)
        for actor in waiting.keys() - known.keys():
            self.pauses[actor] = waiting[actor]
            self._guard.pause(actor)

    async def supervisors(self) -> list[UUID]:
        """The active supervisors. The same query also notices a new policy, which is then loaded."""
        number, found = await self._queries.query(lambda: policies.overseers(self._database, self._branch))
        if number != self._number:
            await self.load()
        return found

    async def await_releases(self) -> None:
        """Polls while an actor is paused, since an approval on another machine sends no Reload."""
        while self.pauses:
            await trio.sleep(_PAUSE_CHECK_SECONDS)
            with contextlib.suppress(PgfsError):
                await self.load()

    def _obey(self, in_force: policies.InForce) -> None:
        if in_force.number > self._number:
            self._number = in_force.number
            self._guard.obey(in_force.policy)
            self._automatic.obey(in_force.policy.savepoints)
            registry.note_failing_closed(self._record, in_force.policy.fail_closed)

    def _brake(self, caller: Caller, version: int) -> None:
        """After a bulk deletion, makes a savepoint of the version before it, and logs the decision."""
        action, is_paused = self.policy.brake.action(), caller.actor in self._guard.paused

        async def act() -> None:
            reason = None
            try:
                saved = await self._automatic.take(f"before {caller.actor} deleted in bulk", "high", caller, version)
                reason = f"savepoint {saved} has them"
            except PgfsError as error:
                log.warning("the brake took no savepoint: %s", error.cause)
            number = await self._log(caller, Question("brake", action, reason), "waiting" if is_paused else "allowed")
            if is_paused:
                self.pauses[caller.actor] = number
                await self.await_releases()

        self._queries.start(act)
        self._queries.start(lambda: self._on_bulk_deletion(version))

    async def _log(self, caller: Caller, question: Question, verdict: str) -> int:
        return await self._queries.until_answered(
            lambda: decisions.log(self._database, self._branch, caller, question, verdict)
        )
