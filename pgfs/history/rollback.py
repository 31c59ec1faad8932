"""Rollback in the database: one segment, however much it takes back."""

from collections.abc import Mapping, Sequence
from uuid import UUID

import msgspec

from pgfs.errors import PgfsError
from pgfs.history import effects, refs, rights, savepoints
from pgfs.model import previews
from pgfs.model.left_out import Removals
from pgfs.model.operations import ROOT, Attributes, Caller, Operation
from pgfs.model.refs import Ref
from pgfs.model.reports import Branch, Effect, Rollback
from pgfs.model.versions import View, count_missing, distance, first_version, missing_from, tip_of
from pgfs.store import segments
from pgfs.store.database import Database
from pgfs.store.operation_clock import Stamp
from pgfs.store.trees import InodeChange, Trees


class Order(msgspec.Struct, frozen=True):
    ref: Ref | None
    caller: Caller
    only_own: bool
    """It may take back nobody's work but its caller's."""
    may_have_effects: bool = True
    expect: str | None = None


class Plan(msgspec.Struct, frozen=True):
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


async def plan(database: Database, branch: Branch, head: int, ref: Ref | None) -> Plan:
    text, version = await target(database, branch, ref)
    trees = Trees(database, branch.workspace_id)
    return Plan(text, await trees.view(head), await trees.view(version))


async def with_removals(database: Database, branch: Branch, plan: Plan) -> Plan:
    from pgfs.history.removals import removals_for  # status needs this module, and not that

    return msgspec.structs.replace(plan, removals=await removals_for(database, branch, plan.new))


async def vet(database: Database, branch: Branch, plan: Plan, order: Order) -> list[Effect]:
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
    plan: Plan,
    caller: Caller,
    dated: Stamp,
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
