"""`pgfs eject`: turns a mount back into plain files.

The files are written and verified beside the mount, which is only then unmounted. One rename puts them in its place.
"""

import contextlib
import os
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from pgfs import chdir
from pgfs.api import discovery, read_checks
from pgfs.api.agents import hooks
from pgfs.api.databases import catalog
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.mounts import mounting, unmounting
from pgfs.api.transfer import import_export
from pgfs.daemon import mount_table, registry
from pgfs.daemon.registry import Record
from pgfs.errors import DamageError, PgfsError
from pgfs.model.limits import DATABASES
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.transfers import Move
from pgfs.store import local_files
from pgfs.transfer import directory_reader, directory_users, durable_io, resume_state, stray_files, verify
from pgfs.transfer.directory_cursor import DirectoryCursor, file_error
from pgfs.transfer.directory_writer import DirectoryWriter
from pgfs.transfer.resume_state import ResumeState
from pgfs.transfer.tally import Tally


def eject(
    directory: PathLike, *, dsn: str | None = None, force: bool = False, dry_run: bool = False, progress: Show = unseen
) -> Move:
    """Replaces a branch's mount, or its unmounted directory, with verified plain files. The history stays in the
    database.

    Hooks that no mount needs any more are uninstalled, unless the project has committed them. `force` cuts off the
    programs that use the mount. Everything that they have written until then is in the files.
    """
    path = discovery.absolute(directory)
    discovery.require_outside_run("eject")
    dsn = chdir.absolute_dsn(dsn)
    with resume_state.exclusively(path), directory_users.outside_of(path):
        earlier = resume_state.read(path)
        if earlier and earlier.kind == "eject":
            if earlier.verified and _is_in_place(earlier):
                if earlier.is_done or dry_run:
                    return replace(earlier.verified, already_done=True, dry_run=dry_run)
                return _finished(earlier)
            if not dry_run:
                _back_out(earlier)
        record = _record_at(path)
        _users(path, force)
        with WorkspaceHandle.open(path, None, dsn) as workspace:
            read_checks.require_all(workspace.connection, workspace.branch, workspace.caller, "eject")
            workspace.flush()
            version = workspace.history().version("now")
            staying = _databases_left(workspace)
            if dry_run:
                tree = import_export.stored_tree(workspace.history(), version)
                report = _report(record, None, len(tree.entries) - 1, tree.size)
                return replace(report, dry_run=True, hooks=hooks.clean_up(record, dry_run=True), warnings=staying)
            plan = ResumeState(
                "eject", os.fsencode(path), os.fsencode(durable_io.temporary_sibling(path)), record.server
            )
            try:
                _write(workspace, record, plan, version, progress)
                users, kept_out = _take_place(workspace, record, plan, force, dsn, progress)
            except BaseException:
                if not _is_in_place(plan):
                    with contextlib.suppress(OSError):  # the next run tries again
                        _back_out(plan)
                raise
        left_behind = list({o.holder.pid: o.holder for o in users}.values())
        return replace(
            _finished(plan), left_behind=left_behind, warnings=staying + stray_files.warnings(path, *kept_out)
        )


def _databases_left(workspace: WorkspaceHandle) -> list[str]:
    server = f"--dsn {quote(workspace.connection.server)} " if workspace.connection.server else ""
    return [
        f"Database {name} is not among the plain files. Its data stays in {workspace.branch}. To get a dump:"
        f' pg_dump "$(pgfs {server}-w {quote(str(workspace.branch))} db url {name})" > {name}.sql'
        for name, definition in catalog.definitions(workspace.history()).items()
        if not definition.attached
    ]


def _record_at(path: Path) -> Record:
    location = discovery.locate(path)
    if location is None:
        raise PgfsError(f"{path} is not a pgfs mount point.", "pgfs workspaces shows what is mounted")
    record = location.record
    if not record.writes or record.private:
        raise PgfsError(f"{location.top} is a read-only or a private mount.", "pgfs export REF DEST copies any tree")
    if record.path != path:
        raise PgfsError(f"{path} is only a part or a view of {record.path}.", f"pgfs eject {quote(str(record.path))}")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise PgfsError(f"You may not write to {path.parent}.", "pgfs export now DEST copies the tree elsewhere")
    for mounted in mount_table.table():
        if mounted.path.is_relative_to(path) and (mounted.path, mounted.key) != (path, record.key):
            raise PgfsError(f"{mounted.source} is mounted at {mounted.path}.", "unmount that first")
    if not mount_table.at(path) and path.exists() and not durable_io.is_empty(path):
        raise _in_the_way(path)
    return record


def _users(path: Path, force: bool) -> list[directory_users.DirectoryUser]:
    """The programs that use the mount. The shell that runs this command is often one of them, and does not block it."""
    found = directory_users.of(path) if mount_table.at(path) else []
    found = [each for each in found if f"{DATABASES}/" not in each.holder.path]  # unmounting stops those servers
    if not force and (others := [o for o in found if not o.is_caller or o.use == "writing"]):
        raise PgfsError(f"{path} is in use by {directory_users.named(others)}.", "end that, or cut it off with --force")
    return found


def _write(workspace: WorkspaceHandle, record: Record, plan: ResumeState, version: int, progress: Show) -> None:
    plan.inode = plan.verified = None
    plan.save()
    tree, tally, draft = import_export.stored_tree(workspace.history(), version), Tally("Writing", progress), plan.aside
    try:
        durable_io.remove_tree(draft)
        draft.mkdir(0o700)
        with DirectoryCursor(draft) as cursor:
            writer = DirectoryWriter(tree, draft, tally)
            writer.write()
            wrong = verify.differences(
                tree, draft, directory_reader.fingerprints_of(draft), Tally("Verifying", progress)
            )
            if wrong := wrong - writer.left_out:
                raise DamageError(
                    f"{draft}{os.fsdecode(min(wrong))} did not read back as it was written, so nothing was ejected.",
                    "check that disk, and try again",
                )
            writer.finish()
            progress("Waiting for the disk")
            durable_io.sync_filesystem(cursor.at(b""))
        plan.inode = draft.stat().st_ino
    except OSError as error:
        raise file_error("write", draft, b"", error, "pgfs export now DEST copies the tree elsewhere") from None
    plan.verified = replace(
        _report(record, str(version), len(tree.entries) - 1, tree.size), omissions=tally.omissions()
    )
    plan.save()


def _take_place(
    workspace: WorkspaceHandle, record: Record, plan: ResumeState, force: bool, dsn: str | None, progress: Show
) -> tuple[list[directory_users.DirectoryUser], list[Path]]:
    """Unmounts, and renames the files into place. After a failure, it mounts the branch again.

    Returns the programs that were cut off, and the places of any files that were written to the unmounted directory.
    """
    assert plan.verified
    with registry.turn_at(plan.path):
        users, was_mounted = _users(plan.path, force), mount_table.at(plan.path)
        try:
            if rescue := unmounting.unmount_record(record, force or bool(users), dsn).rescue_branch:
                raise PgfsError(
                    f"This mount was cut off from {record.branch}, and what it had queued is on branch {rescue}.",
                    f"pgfs merge {rescue}, and eject again",
                )
            with workspace.holding_lease("an eject") as lease:
                if str(lease.head.version) != plan.verified.version:
                    _write(workspace, record, plan, lease.head.version, progress)
                try:
                    kept_out = stray_files.replace_bare(plan.aside, plan.path)
                except OSError as error:
                    if plan.path.is_dir() and not durable_io.is_empty(plan.path):
                        raise _in_the_way(plan.path) from None
                    raise file_error("replace", plan.path, b"", error, "pgfs export now DEST copies the tree") from None
        except BaseException as cause:
            if was_mounted and not (mount_table.at(plan.path) or _is_in_place(plan)):
                with contextlib.suppress(PgfsError, OSError):
                    aside = mounting.mount_record(record, workspace.connection).strays
                    stray_files.add_warnings(cause, stray_files.warnings(plan.path, aside))
            raise
    return users, kept_out


def _is_in_place(plan: ResumeState) -> bool:
    if plan.verified is None or mount_table.at(plan.path) or not plan.is_at(plan.path):
        return False
    if plan.is_done:
        return registry.read(registry.key_of(plan.path)) is None
    # A new, empty directory can reuse the inode number of a deleted draft.
    return not (plan.verified.entries and durable_io.is_empty(plan.path))


def _finished(plan: ResumeState) -> Move:
    assert plan.verified
    local_files.sync_names(plan.path.parent)
    with registry.turn_at(plan.path):
        record = registry.read(registry.key_of(plan.path))
        cleaned = hooks.clean_up(record, dry_run=False) if record else []  # their receipts go with the record
        registry.forget(registry.key_of(plan.path))
    plan.is_done = True
    plan.save()
    return replace(plan.verified, hooks=cleaned)


def _back_out(plan: ResumeState) -> None:
    plan.verified = None
    plan.save()
    durable_io.remove_tree(plan.aside)
    plan.drop()


def _report(record: Record, version: str | None, entries: int, size: int) -> Move:
    return Move(record.spelled_path, record.branch.workspace, record.branch.name, version, entries, size)


def _in_the_way(path: Path) -> PgfsError:
    return PgfsError(
        f"The bare directory {path} holds files that are not in the workspace, so nothing was ejected.",
        "move them elsewhere, and eject again",
    )
