"""Rolls a branch back. `pgfs rollback` on a mount must start fast, so database code is imported only if needed."""

from contextlib import suppress

from pgfs.api import discovery
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError
from pgfs.model import previews
from pgfs.model.changes import Rollback
from pgfs.model.edits import programs_option
from pgfs.model.refs import Ref


def rollback(
    workspace: WorkspaceHandle,
    ref: str | None = None,
    *,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: str | None = None,
) -> Rollback:
    """By default to the latest savepoint that was not automatic. `expect` is that of a dry run.

    If a running program has a database open that would change, it raises ConflictError and changes nothing.
    `stop_programs` ends such programs first, and `force` goes ahead. Every call that rewrites the tree has both.
    """
    workspace.require_present()
    expect, programs = previews.checked(expect), programs_option(stop_programs, force)
    wanted = None if ref is None else Ref.here(ref)
    if dry_run:
        from pgfs.api.edits.blocking_programs import add_to_preview

        workspace.settle()
        return add_to_preview(workspace, workspace.history().preview_rollback(ref), wanted, programs)
    if daemon := workspace.daemon():
        if ref:
            _drain_other_branches(workspace)
        return daemon.ask(protocol.RollBack(wanted, workspace.caller(), expect, programs), Rollback)
    from pgfs.api import policy_checks
    from pgfs.api.history import catch_up
    from pgfs.history.builds.rollback_times import stamps_for
    from pgfs.history.edits import rollback
    from pgfs.history.edits.previews import require_current
    from pgfs.history.edits.rollback import summarised
    from pgfs.model.clock import as_microseconds
    from pgfs.model.versions import tip_of
    from pgfs.store.log import operation_clock

    catch_up(workspace.connection, workspace.branch.workspace_id)
    with workspace.writing("a rollback") as tenure:
        database, call = workspace.connection.database, workspace.connection.call
        plan = call(rollback.plan(database, workspace.branch, tenure.head.version, wanted))
        call(require_current(database, workspace.branch.workspace_id, expect, tenure.head.version, tip_of(plan.new)))
        caller = workspace.caller()
        order = rollback.RollbackRequest(
            wanted, caller, not policy_checks.in_force(workspace).policy.allows(caller, "take-back-others")
        )
        effects = call(rollback.vet(database, workspace.branch, plan, order))
        if not plan.distance:
            return plan.report(None, effects)
        dated = operation_clock.stamp(as_microseconds(tenure.head.at))
        plan = call(rollback.with_removals(database, workspace.branch, plan))
        stamps = call(stamps_for(database, workspace.branch, plan.old, plan.new))
        head = call(rollback.commit(database, workspace.branch, tenure.writer, plan, caller, dated, stamps.states()))
    stamps.wait()
    report = plan.report(head, effects)
    with suppress(PgfsError):  # it is made, whether or not it can be counted
        return report if ref else call(summarised(database, workspace.branch, report))
    return report


def _drain_other_branches(workspace: WorkspaceHandle) -> None:
    """A ref may name another branch, whose mount may still have writes in its queue."""
    branch = workspace.branch

    def is_other(record: Record) -> bool:
        return record.branch.workspace_key == branch.workspace_key and record.branch.id != branch.id

    for daemon in discovery.daemons(is_other):
        daemon.ask(protocol.Drain(), type(None))
