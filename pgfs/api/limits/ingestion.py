"""Builds the Ingest that stores a command's new content, within the quota and the disk's limit."""

from collections.abc import Mapping

from pgfs.api.handle import WorkspaceHandle
from pgfs.api.limits import quotas
from pgfs.api.limits.disk_limit import DiskLimit
from pgfs.store.content import keyring
from pgfs.store.content.file_content import Buffer, FileContent
from pgfs.store.objects import buckets
from pgfs.store.private_server.disk_space import on_disk
from pgfs.transfer.ingest import Ingest, Store
from pgfs.transfer.tally import Tally


def ingest_for(workspace: WorkspaceHandle, tally: Tally, limit: DiskLimit) -> Ingest:
    return ingest_into(workspace, tally, store_for(workspace, limit))


def store_for(workspace: WorkspaceHandle, limit: DiskLimit) -> Store:
    bodies = FileContent(workspace.connection.database, workspace.branch.workspace_id)

    def store(chunks: Mapping[bytes, Buffer], are_large: bool) -> None:
        limit.admit(0 if are_large else on_disk(sum(map(len, chunks.values()))))
        workspace.connection.call(bodies.store(chunks, are_large))

    return quotas.QuotaWriter(workspace, store, limit.action.lower()).store


def ingest_into(workspace: WorkspaceHandle, tally: Tally, store: Store) -> Ingest:
    cipher = workspace.connection.call(keyring.unlocked(workspace.connection.database, workspace.branch.workspace_id))
    site = workspace.connection.call(buckets.load(workspace.connection.database, workspace.branch.workspace_id))
    return Ingest(cipher, store, tally, site.threshold if site else None)
