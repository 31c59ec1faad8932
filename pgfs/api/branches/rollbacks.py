"""Rolls a branch back."""

import time

from msgspec.structs import replace

from pgfs.api import discovery
from pgfs.api.attached import triggers
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.daemon.registry import Record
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
    """Returns the whole tree to `ref`: by default the latest savepoint that was not automatic.

    With `expect` from a dry run, it raises StaleError if the tree has changed since that dry run.
    If a running program has a database open that would change, it raises ConflictError and changes nothing.
    `stop_programs` ends such programs first, and `force` goes ahead anyway. Every call that rewrites the tree has both.
    """
    workspace.require_writable()
    expect, programs = previews.checked(expect), programs_option(stop_programs, force)
    wanted = None if ref is None else Ref.here(ref)
    if dry_run:
        from pgfs.api.edits.blocking_programs import add_to_preview

        workspace.flush()
        return add_to_preview(workspace, workspace.history().preview_rollback(ref), wanted, programs)
    if ref and workspace.daemon():
        _drain_other_branches(workspace)
    has_attached = triggers.is_any_attached(workspace)
    done = workspace.ask(protocol.RollBack(wanted, workspace.caller(), expect, programs), Rollback)
    done = done or _roll_back_unmounted(workspace, wanted, expect)
    if not has_attached:
        return done
    from pgfs.api.attached import drift

    return replace(done, warnings=done.warnings + drift.warnings(workspace, done.before, done.target, is_whole=True))


def _roll_back_unmounted(workspace: WorkspaceHandle, ref: Ref | None, expect: str | None) -> Rollback:
    from pgfs.api import policy_checks
    from pgfs.api.history import catch_up
    from pgfs.history.edits.rollback import RollbackRequest, add_summary, summarised
    from pgfs.history.edits.rollback_sequence import UnmountedRollback

    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    catch_up(workspace.connection, branch.workspace_id)
    with workspace.holding_lease("a rollback") as lease:
        request = RollbackRequest.under_policy(
            policy_checks.in_force(workspace).policy, workspace.caller(), ref, expect
        )
        sequence = UnmountedRollback(database, branch, request, lease)
        report = call(sequence.run())
    time.sleep(sequence.seconds_to_wait())
    return call(add_summary(request, report, lambda: summarised(database, branch, report)))


def _drain_other_branches(workspace: WorkspaceHandle) -> None:
    """A ref may name another branch, whose mount may still have writes in its queue."""
    branch = workspace.branch

    def is_other(record: Record) -> bool:
        return record.branch.workspace_key == branch.workspace_key and record.branch.id != branch.id

    for daemon in discovery.daemons(is_other):
        daemon.ask_if_running(protocol.Drain(), type(None))
