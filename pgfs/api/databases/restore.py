"""`pgfs db restore`: takes a database, or some of its tables, from another version."""

from collections.abc import Sequence

from pgfs.api import identity, policy_checks
from pgfs.api.databases import catalog, diff, past, present, table_restore
from pgfs.api.databases.attached_restore import AttachedRestore, Confirm
from pgfs.api.edits import atomic_edit, pending_commits
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.steps import step_journal
from pgfs.errors import UsageError
from pgfs.history.databases import writers
from pgfs.history.databases.copier import put_database
from pgfs.history.edits.draft import Draft
from pgfs.history.journal import policies, rights
from pgfs.history.journal.decisions import Question
from pgfs.model import paths
from pgfs.model.database_changes import DatabaseRestore
from pgfs.model.progress import Show, unseen
from pgfs.model.versions import missing_from, spell


def restore_database(
    workspace: WorkspaceHandle,
    name: str,
    ref: str,
    *,
    tables: str | Sequence[str] = (),
    confirm: Confirm = False,
    force: bool = False,
    dry_run: bool = False,
    progress: Show = unseen,
) -> DatabaseRestore:
    """Makes a database, or only these tables, as at a ref of any branch. It does all or nothing, and changes no file.

    A table that did not exist at `ref` is dropped. ConflictError is raised if a foreign key would not hold.

    An attached database is written to only with `confirm`: True, or a function that gets the dry run's result and
    returns True. `force` allows another server at its address than the one of the snapshot.
    """
    workspace.require_writable()
    history = workspace.history()
    wanted = [paths.storable(each) for each in ([tables] if isinstance(tables, str) else tables)]
    source, now = history.version(ref), history.version("now")
    then = catalog.definition_of(history, name, ref)
    if (here := catalog.definitions(history).get(name)) and here.attached:
        return AttachedRestore(workspace, name, ref, confirm, dry_run, progress).run(wanted, force)
    if then.attached:
        raise UsageError(
            f"{name} was attached at {ref}, but is not attached now.",
            f"attach it again under that name: pgfs db attach {name} --url-from {then.variable}",
        )
    if wanted:
        return _tables(workspace, history, name, ref, source, wanted, dry_run, progress)
    if dry_run:
        preview = diff.between(history, name, now, source, progress=progress)
        return DatabaseRestore(name, str(source), str(now), [], None, preview, dry_run=True)

    async def build(draft: Draft) -> None:
        draft.source = source
        await put_database(draft, name, source)
        if draft.operations:
            await _require_own_work(draft, name, source)

    edit = atomic_edit.apply(workspace, "restore", build)
    existed = name in catalog.definitions(history, spell(edit.before))
    undo = ["db", "restore", name, spell(edit.before)] if existed else ["db", "remove", name]
    return DatabaseRestore(name, str(source), edit.before, [], undo if edit.version else None)


def _tables(
    workspace: WorkspaceHandle, history: History, name: str, ref: str, source: int, wanted: list[str], dry_run: bool,
    progress: Show,
) -> DatabaseRestore:  # fmt: skip
    identity.forbid_in_sandbox("restore single tables, which runs psql outside it")
    connection, now = workspace.connection, history.version("now")
    catalog.definition_of(history, name)
    if not dry_run:
        draft = Draft(connection.database, workspace.branch, history.view(spell(now)), "restore", workspace.caller())
        draft.source = source
        connection.call(policy_checks.check_edit(draft))
        connection.call(_require_own_work(draft, name, source))
    progress("Starting")
    with past.database_at(history, name, source) as then:
        assert then
        if dry_run:
            with past.database_at(history, name, now) as here:
                assert here
                plan = _logged(table_restore.plan(connection, then.dsn, here.dsn, wanted, ref))
            preview = diff.between(history, name, now, source, plan.names, progress=progress)
            return DatabaseRestore(name, str(source), str(now), plan.names, None, preview, True, warnings=plan.warnings)
        with present.database_now(workspace, name) as dsn:
            plan, saved = _logged(table_restore.plan(connection, then.dsn, dsn, wanted, ref)), list[int]()

            def note_version() -> None:
                """With the tables locked, so that taking the restore back loses no commit."""
                pending_commits.write_out(workspace)
                saved.append(workspace.history().version("now"))

            with step_journal.step(workspace, "db restore", {"name": name, "ref": ref, "tables": plan.names}):
                progress("Restoring")
                table_restore.apply(plan, then.dsn, dsn, note_version)
    undo = ["db", "restore", name, spell(saved[0]), *table_restore.options(plan.names)]
    return DatabaseRestore(name, str(source), str(saved[0]), plan.names, undo, warnings=plan.warnings)


def _logged(plan: table_restore.Plan) -> table_restore.Plan:
    if plan.unlogged:
        raise UsageError(
            f"History has no rows of an unlogged table, so restoring {plan.unlogged[0]} would lose them for good.",
            "leave that table out; ALTER TABLE ... SET LOGGED gives it a history",
        )
    return plan


async def _require_own_work(draft: Draft, name: str, source: int) -> None:
    """History does not say which tables a client wrote, so this judges by the whole database."""
    database, branch, caller = draft.database, draft.branch, draft.caller
    if (await policies.in_force(database, branch.workspace_id)).policy.allows(caller, "take-back-others"):
        return
    lost = missing_from(draft.view, await draft.trees.view(source))
    for other in (await writers.among(database, branch.workspace_id, lost)).get(name, set()) - {caller.actor}:
        reason = f"it would take back what {other or 'an unknown writer'} did to database {name}"
        await rights.refuse(
            database, branch, caller, Question("right", "restore that", reason), rights.hint_for("take-back-others")
        )
