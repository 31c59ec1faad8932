"""`pgfs db restore` for an attached database. It is the only command that writes to one."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from pgfs.api import identity, policy_checks
from pgfs.api.attached import moments
from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.databases import diff, snapshot_edits, snapshot_server, table_restore
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import ConflictError, PgfsError, RefusedError
from pgfs.history import savepoints
from pgfs.history.journal import decisions
from pgfs.history.journal.decisions import Question
from pgfs.model.database_changes import DatabaseDiff, DatabaseRestore
from pgfs.model.progress import Show
from pgfs.model.versions import spell, tip_of
from pgfs.store.attached import restores

Confirm = bool | Callable[[DatabaseRestore], bool]

_POLL_SECONDS = 0.1


class AttachedRestore:
    def __init__(
        self, workspace: WorkspaceHandle, name: str, ref: str, confirm: Confirm, dry_run: bool, progress: Show
    ) -> None:
        self._workspace, self._snapshotter, self._name, self._ref = workspace, Snapshotter(workspace), name, ref
        self._confirm, self._dry_run, self._progress = confirm, dry_run, progress

    def run(self, tables: list[str], force: bool) -> DatabaseRestore:
        identity.forbid_in_sandbox("restore an attached database")
        name, ref = self._name, self._ref
        if not (self._confirm or self._dry_run):
            raise RefusedError(f"{name} is attached, so it may be shared or in production.", "give confirm=True")
        with self._snapshotter as snapshotter:
            self._progress("Taking a snapshot")
            now, history = snapshot_edits.refreshed(snapshotter, name), self._workspace.history()
            source, address = moments.version_of(history, name, ref), now.attachment.address
            if not (then := moments.attached_at(history, source).get(name)) or then.attachment.address != address:
                was = then.attachment.address if then else "a database in the branch"
                raise ConflictError(f"At {ref}, {name} was {was}, and not {address}.", "give a later ref")
            assert now.manifest
            assert then.manifest
            report = DatabaseRestore(
                name, str(source), str(tip_of(now.view)), tables, None, None, self._dry_run, str(address)
            )
            if now.manifest.digest == then.manifest.digest:
                return report
            if now.manifest.cluster != then.manifest.cluster and not (force or self._dry_run):
                _require_empty(snapshotter, now, ref)
            with self._workspace.connection.pinning(self._workspace.branch.workspace_id, source):
                return self._tables(now, then, report) if tables else self._whole(now, then, report)

    def _whole(self, now: Attached, then: Attached, report: DatabaseRestore) -> DatabaseRestore:
        report, snapshotter = self._agreed(report), self._snapshotter
        if self._dry_run:
            return report
        with (
            snapshotter.unpacked(then) as wanted,
            restores.transaction(snapshotter.url_of(now), wanted.tools) as transaction,
            snapshotter.unpacked(before := self._saved()) as present,
        ):
            transaction.replace_all(present, wanted)
        return self._finished(report, before)

    def _tables(self, now: Attached, then: Attached, report: DatabaseRestore) -> DatabaseRestore:
        connection, target, saved = self._workspace.connection, self._snapshotter.url_of(now), list[Attached]()
        with snapshot_server.loaded(self._snapshotter, then, self._name, with_rights=True) as server:
            source = server.dsn(self._name)
            plan = table_restore.plan(connection, source, target, report.tables, self._ref)
            report = self._agreed(replace(report, tables=(names := plan.names), warnings=plan.warnings))
            if self._dry_run:
                return report
            plan = table_restore.plan(connection, source, target, names, self._ref)  # again, as the answer took time
            table_restore.apply(plan, source, target, lambda: saved.append(self._saved()))
        return self._finished(report, *saved)

    def _agreed(self, report: DatabaseRestore) -> DatabaseRestore:
        """Adds what would change, and returns once the caller, and for an agent also a person, has agreed to it."""
        name, old, new, history = self._name, int(report.before), int(report.source), self._workspace.history()
        try:
            preview = diff.between(history, name, old, new, report.tables, progress=self._progress)
            assert preview
        except PgfsError as error:  # this machine may lack an extension that the server has
            preview = DatabaseDiff(name, report.before, report.source, error=error.cause)
        report = replace(report, diff=preview)
        if not self._dry_run:
            self._progress("")
            if callable(self._confirm) and not self._confirm(replace(report, dry_run=True)):
                raise RefusedError("Nothing was restored, since that was not confirmed.", "let confirm return True")
            what = ", ".join(report.tables) or "all"
            action = f"restore {what} of {report.address} from {self._ref} ({preview.summary})"
            _await_person(self._workspace, action, self._progress)
            self._progress("Restoring")
        return report

    def _saved(self) -> Attached:
        """The present, with a savepoint that keeps it from gc."""
        present, workspace = snapshot_edits.refreshed(self._snapshotter, self._name), self._workspace
        reason = savepoints.AutomaticReason(f"before restoring database {self._name}", "high", workspace.caller().actor)
        connection = workspace.connection
        connection.call(savepoints.ensure(connection.database, workspace.branch, present.view, reason))
        return present

    def _finished(self, report: DatabaseRestore, before: Attached) -> DatabaseRestore:
        snapshot_edits.take_all(self._snapshotter)  # so that later refs have the restored state
        version, options = tip_of(before.view), table_restore.options(report.tables)
        return replace(report, before=str(version), undo=["db", "restore", self._name, spell(version), *options])


def _require_empty(snapshotter: Snapshotter, now: Attached, ref: str) -> None:
    """A new container is empty. A tunnel on the same port to some other server is not."""
    with snapshotter.unpacked(now) as present:
        if any(entry.is_data for entry in present.entries()):
            raise ConflictError(
                f"Another server answers at {now.attachment.address} than at {ref}, and it has tables.",
                "if it is the one that you mean, as after recreating a container, add --force",
            )


def _await_person(workspace: WorkspaceHandle, action: str, progress: Show) -> None:
    """No right of the policy spares an agent this."""
    policy, caller = policy_checks.in_force(workspace).policy, workspace.caller()
    if not policy.binds(caller):
        return
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    question = Question("approval", action, "it writes to an attached database", "critical", policy.approval_timeout)
    number = call(decisions.log(database, branch, caller, question, "waiting"))
    progress(f"Waiting for a person to run: pgfs approve {number}")
    while (verdict := call(decisions.numbered(database, branch.workspace_id, [number]))[0].verdict) == "waiting":
        time.sleep(_POLL_SECONDS)
    if verdict != "approved":
        raise RefusedError(
            f"An agent needs a person's approval to restore an attached database, and the request was {verdict}.",
            "ask a person to run this command, or to watch pgfs approvals while you try again",
        )
