"""Asks for the snapshots of attached databases. It imports little, since every savepoint comes here."""

import os

import msgspec

from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.model import paths
from pgfs.model.limits import DATABASES


def is_any_attached(workspace: WorkspaceHandle) -> bool:
    """Without a mount, it may also be true for a database that lives in the branch."""
    if (answer := workspace.ask(protocol.HasAttached(), bool)) is not None:
        return answer
    from pgfs.store.trees import Trees

    trees = Trees(workspace.connection.database, workspace.branch.workspace_id)
    return workspace.connection.call(trees.find(workspace.history().view("now"), DATABASES)) is not None


def take_snapshots(workspace: WorkspaceHandle) -> list[str]:
    """Returns the failures."""
    if not is_any_attached(workspace):
        return []
    variables = {paths.storable(name): paths.storable(value) for name, value in os.environ.items()}
    if (failures := workspace.ask(protocol.TakeSnapshots(variables), list[str])) is not None:
        return failures
    import subprocess

    from pgfs.daemon import subprocesses
    from pgfs.daemon.server_access import Server
    from pgfs.daemon.steps.database_snapshots import NO_ANSWER, PROCESS, SnapshotJob, SnapshotRequest
    from pgfs.model.databases import Snapshots

    database = workspace.connection.database
    lines = SnapshotJob(workspace.branch, Server.of(database.dsn, database.key)), SnapshotRequest(variables, {})
    given = b"".join(msgspec.json.encode(line) + b"\n" for line in lines)
    printed = subprocess.run(subprocesses.command(PROCESS), input=given, stdout=subprocess.PIPE).stdout
    return (msgspec.json.decode(printed, type=Snapshots) if printed else NO_ANSWER).failures
