"""Rollback in the database: one segment, however much it takes back.

Says what a bare rollback took back, for someone who may not know which savepoint was the latest.
"""

from collections.abc import Mapping, Sequence
from uuid import UUID

import msgspec
from msgspec.structs import replace

from pgfs.errors import PgfsError
from pgfs.history import refs, savepoints
from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.journal import effects, rights
from pgfs.model import previews
from pgfs.model.branches import Branch
from pgfs.model.changes import Effect, Rollback, RollbackSummary
from pgfs.model.left_out import Removals
from pgfs.model.operations import ROOT, Attributes, Caller, Operation
from pgfs.model.refs import Ref
from pgfs.model.versions import View, count_missing, distance, first_version, missing_from, not_in_all, tip_of
from pgfs.store.log import segments
from pgfs.store.log.operation_clock import ClockReading
from pgfs.store.pg.database import Database
from pgfs.store.trees import InodeChange, Trees


class RollbackRequest(msgspec.Struct, frozen=True):
    ref: Ref | None
    caller: Caller
    only_own: bool
    """It may take back nobody's work but its caller's."""
    may_have_effects: bool = True
    expect: str | None = None


class RollbackPlan(msgspec.Struct, frozen=True):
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
    """A ref's text and version. Without one, the latest savepoint's."""
    if ref:
        return ref.text, await refs.resolve(database, branch, ref)
    if savepoint := await savepoints.latest(database, branch):
        return savepoint.name, int(savepoint.version)
    raise PgfsError(f"{branch} has no savepoint yet.", 'name a time such as "10m ago", or a version from pgfs log')


async def plan(database: Database, branch: Branch, head: int, ref: Ref | None) -> RollbackPlan:
    text, version = await target(database, branch, ref)
    trees = Trees(database, branch.workspace_id)
    return RollbackPlan(text, await trees.view(head), await trees.view(version))


async def with_removals(database: Database, branch: Branch, plan: RollbackPlan) -> RollbackPlan:
    from pgfs.history.trees.thinned_files import removals_for  # status needs this module, and not that

    return msgspec.structs.replace(plan, removals=await removals_for(database, branch, plan.new))


async def vet(database: Database, branch: Branch, plan: RollbackPlan, order: RollbackRequest) -> list[Effect]:
    """Refuses what the caller may not do. Returns what the rollback will leave standing outside the tree."""
    if order.only_own:
        await rights.require_own_rollback(database, branch, order.caller, plan.old, plan.new)
    if not order.may_have_effects:
        return []
    return await effects.since(database, branch, tip_of(plan.new), plan.ref, missing_from(plan.old, plan.new))


def with_states(changes: Sequence[InodeChange], states: Mapping[int, Attributes]) -> list[InodeChange]:
    """What differs from a rollback's own tree, given what differs from its target's."""
    entries = {change.inode: change.entries for change in changes}
    stamped = [InodeChange(inode, state, entries.get(inode, [])) for inode, state in states.items()]
    return [change for change in changes if change.inode not in states] + stamped


async def commit(
    database: Database,
    branch: Branch,
    writer: UUID,
    plan: RollbackPlan,
    caller: Caller,
    dated: ClockReading,
    states: Mapping[int, Attributes],
) -> int:
    """`states` are those whose times change. Returns the new head. Safe to repeat when the reply was lost."""
    workspace, head = branch.workspace_id, tip_of(plan.old)
    async with database.transaction() as connection:
        ours, *root = await connection.fetchrow(
            "select head = $3 and lease_holder = $4, a.* from pgfs_data.branch b, pgfs_data.inode_at($1, $5, $6) a"
            " where workspace = $1 and id = $2 for update of b",
            workspace, branch.id, head, writer, ROOT, plan.new,
        ) or [False]  # fmt: skip
        if ours:
            operation = Operation("rollback", caller, ROOT, b"/", Attributes(*root), tuple(states.items()))
            dated.apply(operation)
            return await segments.continue_from(
                connection, workspace, branch.id, tip_of(plan.new), head, plan.removals.add_to(operation), writer
            )
        done = await connection.fetchval(
            """
            select s.number from pgfs_data.segment s
            join pgfs_data.batch b on b.workspace = $1 and b.last_version = pgfs_data.first_version(s.number)
            where s.workspace = $1 and s.branch = $2 and s.replaced = $3 and b.writer = $4
            """,
            workspace, branch.id, head, writer,
        )  # fmt: skip
    if done is None:
        raise PgfsError(f"Another writer has taken over {branch}, so nothing was rolled back.", "pgfs status")
    return first_version(done)


_MOST_COMPARED, _MOST_READ = 500, 5_000
"""In operations. They bound its cost, as a rollback's own does not grow with what it takes back."""


async def summarised(database: Database, branch: Branch, report: Rollback) -> Rollback:
    """Call after the rollback, so that nothing waits for this but its caller."""
    workspace, trees = branch.workspace_id, Trees(database, branch.workspace_id)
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
    return replace(report, summary=RollbackSummary(saved_at, steps, paths, is_exact))


async def _differing(database: Database, workspace: int, old: View, new: View) -> int:
    return int(await database.value("select count(*) from pgfs_data.changed_paths($1, $2, $3)", workspace, old, new))


async def _written(database: Database, workspace: int, old: View, new: View) -> int:
    """By the log alone, and only its first part. A directory counts only if it was moved, and then as one path."""
    count: int = await database.value(
        """
        select count(*) from (select distinct path from (select path, change from pgfs_data.log_in($1, $2) limit $3) o
                              where change is not null) written
        """,
        workspace, not_in_all([old, new]), _MOST_READ,
    )  # fmt: skip
    return count
