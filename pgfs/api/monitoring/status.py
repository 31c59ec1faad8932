"""What is mounted, and how far it has got."""

from collections.abc import Callable

import msgspec

from pgfs.api.admin import disk
from pgfs.api.connection import Connection
from pgfs.api.reading.history import catch_up
from pgfs.api.workspace import Workspace
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control.client import Daemon, Unresponsive
from pgfs.daemon.registry import Record
from pgfs.errors import LockedError, UnavailableError
from pgfs.history import savepoints
from pgfs.history.edits import rollback
from pgfs.model import paths
from pgfs.model.reports import Backlog, Member, MountStatus, Status, WorkspaceSummary
from pgfs.store import quotas, workspaces
from pgfs.store.content import keyring
from pgfs.store.log import leases

_CATCH_UP_SECONDS, _ADVICE_SECONDS = 1, 10


def mounts(wanted: Callable[[Record], bool]) -> list[MountStatus]:
    """Those whose daemon has died too."""
    keys = {mounted.key for mounted in mount_table.table()}
    found = []
    for record in filter(wanted, registry.records()):
        pid = backlog = member = None
        try:
            if daemon := Daemon.reach(record):
                pid, backlog, member = daemon.description.pid, daemon.description.backlog, daemon.description.member
        except Unresponsive as error:
            pid, backlog = error.pid, Backlog(0, 0, 0, error.cause, None, error.hint)
        if pid or record.key in keys:
            at, log = None if record.at is None else str(record.at), paths.storable(str(record.log))
            names = record.spelled_path, record.branch.workspace, record.branch.name
            ended = None if pid else record.why_ended()
            found.append(MountStatus(*names, at, pid, log, backlog, not record.writes, member, ended))
    return found


def status(workspace: Workspace) -> Status:
    """Works without the database too: that is when the backlog matters."""
    from pgfs.api.steps import hooks  # listing branches and workspaces does not need it

    report, key = _without_hooks(workspace), workspace.branch.key
    records = [record for record in registry.records() if record.branch.key == key and record.writes]
    records = [record for record in records if record.wanted and not record.private]
    # Without its daemon or the database, a read in a mount could hang.
    live = set() if report.problem else {mount.path for mount in report.mounts if mount.pid}
    answering = [record for record in records if record.spelled_path in live]
    warning = disk.warning(_ADVICE_SECONDS, max((record.limits.reserve_mib for record in records), default=None))
    return msgspec.structs.replace(report, disk=warning, hooks=hooks.noteworthy(records, answering, workspace.location))


def _without_hooks(workspace: Workspace) -> Status:
    branch, connection = workspace.branch, workspace.connection
    if (local := _of_mounts(workspace)).problem:
        return local
    try:
        database, call = connection.database, connection.call
        if not any(mount.backlog.seconds > _CATCH_UP_SECONDS for mount in local.mounts if mount.backlog):
            catch_up(connection, branch.workspace_id, _CATCH_UP_SECONDS)
            if (local := _of_mounts(workspace)).problem:
                return local
        head, latest = call(workspaces.head(database, branch)), call(savepoints.latest(database, branch))
        since = call(rollback.plan(database, branch, head.version, None)).distance if latest else None
        rescues = call(workspaces.rescue_branches(database, branch.workspace_id))
        elsewhere = _elsewhere(workspace, local.mounts)
        quota = call(quotas.in_force(database, branch.workspace_id))
        encrypted = call(keyring.cipher(database, branch.workspace_id)).is_encrypted
    except LockedError as error:
        return msgspec.structs.replace(local, problem=error.cause, hint=error.hint, encrypted=True)
    except UnavailableError as error:
        return msgspec.structs.replace(local, problem=error.cause, hint=error.hint)
    return msgspec.structs.replace(
        local, version=str(head.version), changed_at=head.at, savepoint=latest, operations_since_savepoint=since,
        rescue_branches=rescues, encrypted=encrypted, quota=quota, elsewhere=elsewhere,
    )  # fmt: skip


def _elsewhere(workspace: Workspace, here: list[MountStatus]) -> list[Member]:
    """Machines that were cloned share their mounts' identities, so those count only where no daemon answers."""
    branch, connection = workspace.branch, workspace.connection
    answering = {mount.path: mount.member for mount in here if mount.member}
    records = [record for record in registry.records() if record.branch.key == branch.key]
    silent = {record.identity for record in records if record.spelled_path not in answering}
    members = connection.call(leases.members(connection.database, branch))
    return [member for mount, member in members if mount not in silent and member.id not in answering.values()]


def _of_mounts(workspace: Workspace) -> Status:
    branch = workspace.branch
    own = mounts(lambda record: record.branch.key == branch.key)
    present = {mount.path for mount in own}
    wanted = [record.spelled_path for record in registry.records() if record.wanted and record.branch.key == branch.key]
    missing = [path for path in wanted if path not in present]
    report = Status(
        branch.workspace, branch.name, workspace.connection.server or "private", own, missing_mounts=missing
    )
    failing = next((mount.backlog for mount in own if mount.backlog and mount.backlog.problem), None)
    return msgspec.structs.replace(report, problem=failing.problem, hint=failing.hint) if failing else report


def summaries(connection: Connection) -> list[WorkspaceSummary]:
    if connection.is_unborn:
        return []
    keys = {branch.key for branch in connection.call(workspaces.branches(connection.database))}
    live = [mount for mount in mounts(lambda record: record.branch.key in keys) if mount.pid]
    return [
        msgspec.structs.replace(summary, mounts=[mount.path for mount in live if mount.workspace == summary.name])
        for summary in connection.call(workspaces.summaries(connection.database))
    ]
