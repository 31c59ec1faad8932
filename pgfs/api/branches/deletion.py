"""Deletes savepoints, branches and workspaces, and brings back deleted branches and workspaces."""

import contextlib
import shlex
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from pgfs.api import discovery, policy_checks
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle, find
from pgfs.api.history import catch_up
from pgfs.api.mounts import idle_mounts
from pgfs.daemon import registry
from pgfs.daemon.registry import Record
from pgfs.daemon.services.endpoints import Endpoints
from pgfs.errors import PgfsError, UsageError
from pgfs.history import savepoints
from pgfs.model import names
from pgfs.model.branches import Branch, Deletion
from pgfs.model.retention import Collection, Deleted
from pgfs.store import quotas, soft_delete, vacuum, workspaces
from pgfs.store.content import cache_files
from pgfs.store.log import writers
from pgfs.store.pg.database import Row
from pgfs.upkeep import retention
from pgfs.upkeep.gc import ages
from pgfs.upkeep.objects import erased_workspaces
from pgfs.upkeep.objects.inventory import as_text


def delete_savepoint(workspace: WorkspaceHandle, name: str, *, dry_run: bool = False) -> Deletion:
    """Deletes a savepoint of this branch. Existing forks that inherited it can still name it."""
    names.validate(name, "savepoint")
    policy_checks.require(workspace, "erase", f"delete savepoint {name}")
    connection, branch = workspace.connection, workspace.branch
    owner, version = connection.call(savepoints.owner_of(connection.database, branch, name))
    if owner not in (branch.name, None):
        command = shlex.join(["pgfs", "-w", f"{branch.workspace}/{owner}", "delete", "savepoint", name])
        raise PgfsError(f'"{name}" is a savepoint of {owner}, which {branch.name} was forked from.', command)
    if not dry_run:
        connection.call(soft_delete.delete_savepoint(connection.database, branch, name))
    return Deletion("savepoint", name, str(version), dry_run)


def delete_branch(workspace: WorkspaceHandle, name: str, *, dry_run: bool = False) -> Deletion:
    """Deletes a branch, which must not be mounted. Its forks are not affected."""
    names.validate(name, "branch")
    policy_checks.require(workspace, "erase", f"delete branch {name}")
    connection = workspace.connection
    branch = find(connection, f"{workspace.branch.workspace}/{name}")
    if name == names.MAIN:
        raise UsageError(
            "A workspace's first branch cannot be deleted.", "pgfs delete workspace NAME deletes all of it"
        )

    def shows_it(record: Record) -> bool:
        return record.branch.key == branch.key

    _require_unmounted(shows_it, dry_run)
    catch_up(connection, branch.workspace_id)
    head = connection.call(workspaces.head(connection.database, branch)).version
    if not dry_run:
        connection.call(writers.free(connection.database, branch))
        connection.call(soft_delete.delete_branch(connection.database, branch))
        _forget(shows_it)
        Endpoints(branch).remove()
    return Deletion("branch", name, str(head), dry_run, _until(connection, branch))


def delete_workspace(workspace: WorkspaceHandle, *, now: bool = False, dry_run: bool = False) -> Deletion:
    """Deletes the workspace with all its branches, none of which may be mounted.

    It can be brought back until its retention runs out. `now` erases it at once instead.
    """
    connection, branch = workspace.connection, workspace.branch
    policy_checks.require(workspace, "erase", f"delete workspace {branch.workspace}")

    def shows_it(record: Record) -> bool:
        return record.branch.workspace_key == branch.workspace_key

    _require_unmounted(shows_it, dry_run)
    until, notes = None if now else _until(connection, branch), list[str]()
    if not dry_run:
        branches = connection.call(workspaces.branches(connection.database, branch.workspace_id))
        for each in branches:
            connection.call(writers.free(connection.database, each))
        if now:
            freed = reclaimable(connection, branch)
            erase = partial(soft_delete.erase_workspace, connection.database, branch)
            left = connection.call(erased_workspaces.with_objects(connection.database, branch.workspace_id, erase))
            notes += as_text(left or [])
            if freed:
                connection.call(vacuum.reclaim(connection.database, is_forced=False, freed=freed))
        else:
            connection.call(soft_delete.delete_workspace(connection.database, branch))
        for each in branches:
            writers.erase_spools(each)
            Endpoints(each).remove()
        with contextlib.suppress(OSError):
            cache_files.drop(branch.workspace_key)
        _forget(shows_it)
        if disk := connection.database.disk:
            disk.forget_advice()
    return Deletion("workspace", branch.workspace, None, dry_run, until, notes)


def reclaimable(connection: ServerConnection, branch: Branch) -> int:
    """The workspace's stored bytes if the disk is so full that erasing it must shrink the tables, or else 0."""
    database = connection.database
    return (
        connection.call(quotas.stored_bytes(database, branch.workspace_id)) if vacuum.is_short_of_room(database) else 0
    )


def deleted_branches(workspace: WorkspaceHandle) -> list[Deleted]:
    """The deleted branches that can still be brought back, newest first."""
    connection, branch = workspace.connection, workspace.branch
    rows = connection.call(soft_delete.deleted_branches(connection.database, branch.workspace_id))
    return [
        Deleted("branch", r["name"], r["deleted_at"], _until(connection, branch, r["deleted_at"]), r["full_name"])
        for r in rows
    ]


def undelete_branch(workspace: WorkspaceHandle, name: str, *, new_name: str | None = None) -> str:
    """Brings back the branch of that name that was deleted last, with its savepoints. Returns its name."""
    connection, number = workspace.connection, workspace.branch.workspace_id
    names.validate(new_name := new_name or name.partition("@")[0], "branch")
    workspace.require_access("admin")
    rows = connection.call(soft_delete.deleted_branches(connection.database, number))
    if not (row := next((row for row in rows if name in (row["name"], row["full_name"])), None)):
        raise PgfsError(f'No branch named "{name}" can be brought back.', "pgfs undelete branch lists those that can")
    if not connection.call(soft_delete.undelete_branch(connection.database, number, row["id"], new_name)):
        raise PgfsError(f'The name "{new_name}" is in use now.', "give it another name with --as")
    return new_name


def deleted_workspaces(connection: ServerConnection) -> list[Deleted]:
    return [
        Deleted("workspace", row["name"], row["deleted_at"], _expiry(row), row["full_name"])
        for row in _deleted(connection)
    ]


def undelete_workspace(connection: ServerConnection, name: str, new_name: str | None) -> str:
    names.validate(new_name := new_name or name.partition("@")[0], "workspace")
    if not (branch := find_deleted(connection, name)):
        hint = "pgfs undelete workspace lists those that can"
        raise PgfsError(f'No workspace named "{name}" can be brought back.', hint)
    if not connection.call(soft_delete.undelete_workspace(connection.database, branch.workspace_id, new_name)):
        raise PgfsError(f'There is another workspace named "{new_name}" now.', "give it another name with --as")
    return new_name


def find_deleted(connection: ServerConnection, name: str) -> Branch | None:
    """The first branch of the most recently deleted workspace with that name."""
    for row in _deleted(connection):
        if name in (row["name"], row["full_name"]):
            return replace(
                connection.call(workspaces.branches(connection.database, row["id"]))[0], workspace=row["name"]
            )
    return None


def only_deleted(connection: ServerConnection, name: str) -> Branch | None:
    """As find_deleted(), but None if a workspace that is not deleted has the name."""
    branch = find_deleted(connection, name)
    living = connection.call(workspaces.summaries(connection.database)) if branch else []
    return None if any(each.name == name for each in living) else branch


def erase_expired(
    connection: ServerConnection,
    report: Collection,
    trust: ages.Trust,
    only: Branch | None = None,
    window: float | None = None,
) -> None:
    """Erases the deleted workspaces whose retention has run out. `only` limits that to one workspace."""
    if not (dry_run := report.dry_run):
        report.notes += as_text(connection.call(erased_workspaces.finish(connection.database)))
    for row in _deleted(connection):
        if only and only.workspace_id != row["id"]:
            continue
        seconds = retention.decode(row["retention"]).deleted if window is None else window
        if (
            connection.call(ages.read(connection.database, row["id"], trust, dry_run))
            .recent(seconds)
            .includes(row["deleted_at"])
        ):
            continue
        if only and not dry_run:
            policy_checks.require(WorkspaceHandle(connection, only), "erase", f"erase workspace {only.workspace}")
        erase = partial(soft_delete.erase_if_deleted, connection.database, row["id"], row["deleted_at"])
        notes = (
            [] if dry_run else connection.call(erased_workspaces.with_objects(connection.database, row["id"], erase))
        )
        if notes is not None:
            report.workspaces.append(row["name"])
            report.notes += as_text(notes)


def _deleted(connection: ServerConnection) -> list[Row]:
    return [] if connection.is_uncreated else connection.call(soft_delete.deleted_workspaces(connection.database))


def _expiry(workspace: Row) -> datetime:
    until: datetime = workspace["deleted_at"] + timedelta(seconds=retention.decode(workspace["retention"]).deleted)
    return until


def _until(connection: ServerConnection, branch: Branch, deleted_at: datetime | None = None) -> datetime:
    window = connection.call(retention.load(connection.database, branch.workspace_id)).deleted
    return (deleted_at or datetime.now(UTC)) + timedelta(seconds=window)


def _require_unmounted(wanted: Callable[[Record], bool], dry_run: bool) -> None:
    """A mount that only keeps a database's URL working is not in the way."""
    for mount in discovery.mount_statuses(lambda record: wanted(record) and not record.private):
        raise PgfsError(
            f"{mount.workspace}/{mount.branch} is mounted at {mount.path}.", f"pgfs unmount {shlex.quote(mount.path)}"
        )
    if not dry_run:
        idle_mounts.remove(wanted)
        for mount in discovery.mount_statuses(wanted):
            name = f"{mount.workspace}/{mount.branch}"
            hint = f"wait for its run, or end its processes with {shlex.join(['pgfs', '-w', name, 'stop', '--all'])}"
            raise PgfsError(f"{name} is mounted at {mount.path}.", hint)


def _forget(wanted: Callable[[Record], bool]) -> None:
    for record in filter(wanted, registry.records()):
        registry.forget(record.key)
