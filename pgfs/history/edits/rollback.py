"""The parts of a rollback: its request, its plan, its commit and its summary. rollback_sequence.py runs them in order.

The commit adds one segment that continues from the target, so its cost does not grow with how much it takes back.
"""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Self
from uuid import UUID

import msgspec
from msgspec.structs import replace

from pgfs.errors import PgfsError
from pgfs.history import refs, savepoints
from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.databases.timeline import DatabaseTimeline
from pgfs.history.journal import effects, restored_effects
from pgfs.model import previews
from pgfs.model.branches import Branch
from pgfs.model.changes import Effect, Rollback, RollbackSummary
from pgfs.model.left_out import Removals
from pgfs.model.limits import DATABASES
from pgfs.model.operations import ROOT, Attributes, Caller, Operation
from pgfs.model.policy import Policy
from pgfs.model.refs import Ref
from pgfs.model.versions import View, count_missing, distance, missing_from, not_in_all, tip_of
from pgfs.store.log import segments
from pgfs.store.log.operation_clock import ClockReading
from pgfs.store.pg.database import Database
from pgfs.store.trees import InodeChange, Trees


class RollbackRequest(msgspec.Struct, frozen=True):
    """Who asks for a rollback to which ref. Build it with under_policy()."""

    ref: Ref | None
    caller: Caller
    only_own: bool
    """The caller may take back only its own work, and stop only its own processes."""
    expect: str | None
    """The token of a dry run. The rollback is refused if the trees have changed since."""
    may_have_effects: bool
    """False if the workspace is known to have no effects, which saves a query."""

    @classmethod
    def under_policy(
        cls, policy: Policy, caller: Caller, ref: Ref | None, expect: str | None = None, may_have_effects: bool = True
    ) -> Self:
        """The one place that decides whose work a caller may roll back."""
        return cls(ref, caller, not policy.allows(caller, "take-back-others"), expect, may_have_effects)


class RollbackPlan(msgspec.Struct, frozen=True):
    """The present tree (`old`), the target (`new`), and the target's files that gc has thinned and that must go."""

    ref: str
    old: View
    new: View
    removals: Removals = msgspec.field(default_factory=Removals)

    @property
    def distance(self) -> int:
        return distance(self.old, self.new)

    def report(self, version: int | None = None, effects: Sequence[Effect] = ()) -> Rollback:
        undone, restored = count_missing(self.old, self.new), count_missing(self.new, self.old)
        written = None if version is None else str(version)
        head, tip = tip_of(self.old), tip_of(self.new)
        left = self.removals.left_out
        return Rollback(
            self.ref, str(tip), str(head), written, undone, restored, previews.seen(head, tip), effects=list(effects),
            warnings=left.warnings(), left_out=left.spelled(),
        )  # fmt: skip


async def target(database: Database, branch: Branch, ref: Ref | None) -> tuple[str, int]:
    """The ref's text and version. Without a ref, the latest savepoint's name and version."""
    if ref:
        return ref.text, await refs.resolve(database, branch, ref)
    if savepoint := await savepoints.latest(database, branch):
        return savepoint.name, int(savepoint.version)
    raise PgfsError(f"{branch} has no savepoint yet.", 'name a time such as "10m ago", or a version from pgfs log')


async def plan(database: Database, branch: Branch, head: int, ref: Ref | None) -> RollbackPlan:
    text, version = await target(database, branch, ref)
    trees = Trees(database, branch.workspace_id)
    return RollbackPlan(text, await trees.view(head), await trees.view(version))


async def lasting_effects(database: Database, branch: Branch, plan: RollbackPlan) -> list[Effect]:
    """The effects outside the tree, such as a push, of the steps that the rollback takes back. It cannot undo them."""
    undone = missing_from(plan.old, plan.new)
    found = await effects.since(database, branch, tip_of(plan.new), plan.ref, undone)
    return await restored_effects.without(database, branch.workspace_id, found, plan.old, undone)


def with_states(changes: Sequence[InodeChange], states: Mapping[int, Attributes]) -> list[InodeChange]:
    """Adds the inodes that got new times to the changes between the old tree and the target."""
    entries = {change.inode: change.entries for change in changes}
    stamped = [InodeChange(inode, state, entries.get(inode, [])) for inode, state in states.items()]
    return [change for change in changes if change.inode not in states] + stamped


async def commit(
    database: Database,
    branch: Branch,
    writer: UUID,
    plan: RollbackPlan,
    caller: Caller,
    clock: ClockReading,
    states: Mapping[int, Attributes],
) -> int:
    """Returns the new head. `states` holds the inodes that get new times. Safe to repeat if the reply was lost."""
    workspace, head = branch.workspace_id, tip_of(plan.old)
    async with database.transaction() as connection:
        ours, *root = await connection.fetchrow(
            "select head = $3 and lease_holder = $4, a.* from pgfs_data.branch b, pgfs_data.inode_at($1, $5, $6) a"
            " where workspace = $1 and id = $2 for update of b",
            workspace, branch.id, head, writer, ROOT, plan.new,
        ) or [False]  # fmt: skip
        if ours:
            operation = Operation("rollback", caller, ROOT, b"/", Attributes(*root), tuple(states.items()))
            clock.apply(operation)
            return await segments.continue_from(
                connection, workspace, branch.id, tip_of(plan.new), head, plan.removals.add_to(operation), writer
            )
        done = await segments.continued_by(connection, workspace, branch.id, head, writer)
    if done is None:
        raise PgfsError(f"Another writer has taken over {branch}, so nothing was rolled back.", "pgfs status")
    return done


_MOST_COMPARED, _MOST_READ = 500, 5_000
"""Numbers of operations. They bound the summary's cost, so that a large rollback stays as fast as a small one."""


async def add_summary(
    request: RollbackRequest, report: Rollback, summarise: Callable[[], Awaitable[Rollback]]
) -> Rollback:
    """Only a rollback without a ref gets a summary, since its user may not know which savepoint was the latest.

    `summarise` runs summarised(). Call this after releasing the lease, so that no writer waits for it.
    """
    if report.version and not request.ref:
        with contextlib.suppress(PgfsError):  # the rollback has happened, even if its changes cannot be counted
            return await summarise()
    return report


async def summarised(database: Database, branch: Branch, report: Rollback, known: View = ()) -> Rollback:
    """The report, with the numbers of steps and paths that the rollback took back."""
    workspace, trees = branch.workspace_id, Trees(database, branch.workspace_id, known=known)
    old, new = await trees.view(int(report.before)), await trees.view(int(report.target))
    row = await database.row(
        f"""
        select (select created_at from pgfs_data.savepoints_of($1, $3) where name = $4),
               (select count(*) from pgfs_data.step s
                where s.workspace = $1 and not isempty($2::int8multirange)
                  and coalesce(s.ended_at, 'infinity') >= (select least(
                      (select at from pgfs_data.log_forwards($1, lower($2::int8multirange)) limit 1),
                      (select min(at) from pgfs_data.clock_change
                       where workspace = $1 and version >= lower($2::int8multirange))))
                  and exists (select from pgfs_data.log_of_step($1, s.id) o
                              where o.version >= lower($2::int8multirange)
                                and o.version <@ $2::int8multirange and {CHANGES_TREE} offset 0)),
               exists (select from unnest($5::int8multirange) stretch, pgfs_data.log_directory_moves($1)
                       where version >= lower(stretch) and version < upper(stretch))
        """,
        workspace, missing_from(old, new), branch.id, report.ref, not_in_all([old, new]),
    )  # fmt: skip
    assert row
    saved_at, steps, moves_directory = row
    is_exact = distance(old, new) <= _MOST_COMPARED and not moves_directory
    paths = await (_differing if is_exact else _written)(database, workspace, old, new)
    changed = await (await DatabaseTimeline.load(database, workspace)).differing(old, new)
    return replace(report, summary=RollbackSummary(saved_at, steps, paths, is_exact, changed))


async def _differing(database: Database, workspace: int, old: View, new: View) -> int:
    query = "select count(*) from pgfs_data.changed_paths($1, $2, $3) where position($4 in path) <> 1"
    return int(await database.value(query, workspace, old, new, DATABASES.encode()))


async def _written(database: Database, workspace: int, old: View, new: View) -> int:
    """A lower bound, from the first part of the log. A directory counts only if it was moved, and as one path."""
    count: int = await database.value(
        """
        select count(*) from (select distinct path from (select path, change from pgfs_data.log_in($1, $2) limit $3) o
                              where change is not null and not path ^@ $4) written
        """,
        workspace, not_in_all([old, new]), _MOST_READ, DATABASES,
    )  # fmt: skip
    return count
