"""`pgfs status` and `pgfs workspaces`: what is mounted, and what is still queued."""

import msgspec

from pgfs.api import discovery, disk
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import catch_up
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.errors import LockedError, UnavailableError
from pgfs.history import savepoints
from pgfs.history.databases.timeline import DatabaseTimeline
from pgfs.history.edits import rollback
from pgfs.model.branches import WorkspaceSummary
from pgfs.model.mounts import Member, MountStatus, Status
from pgfs.model.sandboxes import Process
from pgfs.model.versions import not_in_all
from pgfs.store import quotas, workspaces
from pgfs.store.content import keyring
from pgfs.store.log import leases

_CATCH_UP_SECONDS, _ADVICE_SECONDS = 1, 10


def status(workspace: WorkspaceHandle) -> Status:
    """The branch's head, its mounts and their queues. It works without the database too, when queues matter most."""
    from pgfs.api.agents import hooks  # `pgfs workspaces` does not need it

    report, key = _without_hooks(workspace), workspace.branch.key
    records = [record for record in registry.records() if record.branch.key == key and record.writes]
    records = [record for record in records if record.wanted and not record.private]
    # Without its daemon or the database, a read in a mount could hang.
    live = set() if report.problem else {mount.path for mount in report.mounts if mount.pid}
    answering = [record for record in records if record.spelled_path in live]
    warning = disk.warning(_ADVICE_SECONDS, max((record.limits.reserve_mib for record in records), default=None))
    listed = (workspace.ask(protocol.ListProcesses(), list[Process]) or []) if live else []
    report = msgspec.structs.replace(
        report,
        servers=[process.command.removeprefix("database ") for process in listed if process.is_server],
        services=sorted({process.service for process in listed if process.service and process.pid}),
    )
    return msgspec.structs.replace(report, disk=warning, hooks=hooks.for_status(records, answering, workspace.location))


def _without_hooks(workspace: WorkspaceHandle) -> Status:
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
        since, changed = None, list[str]()
        if latest:
            plan = call(rollback.plan(database, branch, head.version, None))
            timeline = call(DatabaseTimeline.load(database, branch.workspace_id))
            since = plan.distance - call(timeline.count_housekeeping(not_in_all([plan.old, plan.new])))
            changed = call(timeline.differing(plan.old, plan.new))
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
        rescue_branches=rescues, encrypted=encrypted, quota=quota, elsewhere=elsewhere, changed_databases=changed,
    )  # fmt: skip


def _elsewhere(workspace: WorkspaceHandle, here: list[MountStatus]) -> list[Member]:
    """The branch's mounts and writing commands on other machines.

    Cloned machines share their mounts' identities, so an identity is used only for a mount whose daemon does not
    answer.
    """
    branch, connection = workspace.branch, workspace.connection
    answering = {mount.path: mount.member for mount in here if mount.member}
    records = [record for record in registry.records() if record.branch.key == branch.key]
    silent = {record.identity for record in records if record.spelled_path not in answering}
    members = connection.call(leases.members(connection.database, branch))
    return [member for mount, member in members if mount not in silent and member.id not in answering.values()]


def _of_mounts(workspace: WorkspaceHandle) -> Status:
    branch = workspace.branch
    own = discovery.mount_statuses(lambda record: record.branch.key == branch.key)
    present = {mount.path for mount in own}
    wanted = [record.spelled_path for record in registry.records() if record.wanted and record.branch.key == branch.key]
    missing = [path for path in wanted if path not in present]
    report = Status(
        branch.workspace, branch.name, workspace.connection.server or "private", own, missing_mounts=missing
    )
    failing = next((mount.backlog for mount in own if mount.backlog and mount.backlog.problem), None)
    return msgspec.structs.replace(report, problem=failing.problem, hint=failing.hint) if failing else report


def summaries(connection: ServerConnection) -> list[WorkspaceSummary]:
    if connection.is_uncreated:
        return []
    keys = {branch.key for branch in connection.call(workspaces.branches(connection.database))}
    live = [mount for mount in discovery.mount_statuses(lambda record: record.branch.key in keys) if mount.pid]
    return [
        msgspec.structs.replace(summary, mounts=[mount.path for mount in live if mount.workspace == summary.name])
        for summary in connection.call(workspaces.summaries(connection.database))
    ]
