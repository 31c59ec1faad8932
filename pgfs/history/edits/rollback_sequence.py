"""The steps of a rollback, in their one order, for a mounted branch and for an unmounted one alike.

docs/internals/architecture.md explains why a mount needs this order.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar
from uuid import UUID

from pgfs.history.builds.new_times import NewTimes
from pgfs.history.builds.rollback_times import times_for_rollback
from pgfs.history.edits import previews, removals, rollback
from pgfs.history.edits.rollback import RollbackPlan, RollbackRequest
from pgfs.history.journal import rights
from pgfs.model.branches import Branch
from pgfs.model.changes import Effect, Rollback
from pgfs.model.clock import as_microseconds
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, tip_of
from pgfs.store.log import operation_clock
from pgfs.store.log.command_lease import CommandLease
from pgfs.store.log.operation_clock import ClockReading
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

T = TypeVar("T")


class CommittedRollback(NamedTuple):
    head: int
    at: int
    """The time of the rollback's operation, in microseconds."""
    states: dict[int, Attributes]
    """The inodes that got a new time."""


class RollbackSequence(ABC):
    """One rollback, by a writer that holds the branch's lease throughout run().

    run() plans, checks and commits. A mount overrides the stages below it to hold back its programs and to swap its
    caches. run() uses no event loop of its own, since a mount runs it on trio and a command on asyncio.
    """

    def __init__(self, database: Database, branch: Branch, request: RollbackRequest, known: View = ()) -> None:
        self.database, self.branch, self.request = database, branch, request
        self._trees = Trees(database, branch.workspace_id, known=known)
        self._times = NewTimes()

    async def run(self) -> Rollback:
        # As much as possible happens before any program has to wait.
        ref, target = await self.query(self._target)
        doomed = await self.query(lambda: removals.for_tree(self.database, self.branch, target, None))
        async with self.holding_writes():
            present = await self.present()
            if doomed.depend_on_present or doomed.left_out:
                doomed = await self.query(lambda: removals.for_tree(self.database, self.branch, target, present))
            self._times = await self.query(lambda: times_for_rollback(self.database, self.branch, present, target))
        async with self.holding_all_requests():  # nothing may be awaited between the two blocks, or a write gets in
            plan = RollbackPlan(ref, await self.present(), target, doomed)
            effects = await self._check(plan)
            return plan.report(await self.apply(plan) if plan.distance else None, effects)

    def seconds_to_wait(self) -> float:
        """Some new file times may lie just ahead. The caller releases the lease, then waits until they have passed."""
        return self._times.seconds_ahead()

    async def commit(self, plan: RollbackPlan) -> CommittedRollback:
        """This transaction is the rollback: a crash before it leaves the old tree, and a crash after it the new."""
        clock, states, writer, caller = self.read_clock(), self._times.states(), self.writer(), self.request.caller
        head = await self.write(
            lambda: rollback.commit(self.database, self.branch, writer, plan, caller, clock, states)
        )
        return CommittedRollback(head, clock.at, states)

    async def _target(self) -> tuple[str, View]:
        ref, version = await rollback.target(self.database, self.branch, self.request.ref)
        return ref, await self._trees.view(version)

    async def _check(self, plan: RollbackPlan) -> list[Effect]:
        """Refuses an outdated preview, or a caller without the right. Returns the effects that will stay in place."""
        database, branch, request = self.database, self.branch, self.request
        if request.expect is not None:
            versions = tip_of(plan.old), tip_of(plan.new)
            await self.query(lambda: previews.require_current(database, branch.workspace_id, request.expect, *versions))
        if request.only_own:
            await self.query(lambda: rights.require_own_rollback(database, branch, request.caller, plan.old, plan.new))
        if not request.may_have_effects:
            return []
        return await self.query(lambda: rollback.lasting_effects(database, branch, plan))

    # The stages

    @abstractmethod
    async def present(self) -> View:
        """The branch's tree now, with every earlier write committed."""

    @abstractmethod
    def writer(self) -> UUID:
        """The writer that holds the lease."""

    @abstractmethod
    def read_clock(self) -> ClockReading:
        """The time for the rollback's operation."""

    def holding_writes(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Within the block, programs can read but not write."""
        return contextlib.nullcontext()

    def holding_all_requests(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Within the block, programs can neither read nor write."""
        return contextlib.nullcontext()

    async def apply(self, plan: RollbackPlan) -> int:
        """Calls commit(), and returns the new head."""
        return (await self.commit(plan)).head

    async def query(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs work that changes no tree, and so may be repeated or given up."""
        return await work()

    async def write(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs the commit."""
        return await work()


class UnmountedRollback(RollbackSequence):
    """A command's rollback of a branch that has no mount on this machine."""

    def __init__(self, database: Database, branch: Branch, request: RollbackRequest, lease: CommandLease) -> None:
        super().__init__(database, branch, request)
        self._lease = lease
        self._present: View | None = None

    async def present(self) -> View:
        if self._present is None:
            self._present = await self._trees.view(self._lease.head.version)
        return self._present

    def writer(self) -> UUID:
        return self._lease.writer

    def read_clock(self) -> ClockReading:
        return operation_clock.stamp(as_microseconds(self._lease.head.at))
