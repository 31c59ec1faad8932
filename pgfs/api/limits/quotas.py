"""Shows and sets a workspace's quota, and enforces it for commands that store content."""

import threading
from collections.abc import Callable, Mapping

from pgfs.api import policy_checks
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import catch_up
from pgfs.errors import PgfsError, UsageError
from pgfs.model.disk_usage import Quota, allowance
from pgfs.store import quotas
from pgfs.store.content.file_content import Buffer
from pgfs.util import sizes

_CHUNK_ROW_BYTES = 68


def quota(workspace: WorkspaceHandle) -> Quota:
    """The quota, if there is one, and the stored bytes of all branches."""
    catch_up(workspace.connection, workspace.branch.workspace_id)
    return Quota.of(_limit(workspace), _stored(workspace))


def set_quota(workspace: WorkspaceHandle, size: int | str | None) -> Quota:
    """Sets the quota for all branches together: bytes, or a size such as "10G". None or "off" removes it."""
    if isinstance(size, str):
        size = None if size.strip().lower() == "off" else sizes.parse(size)
    if size is not None and not 0 < size <= sizes.LARGEST:
        raise UsageError(f"A quota is at least 1 byte and at most {sizes.spell(sizes.LARGEST)}.", "pgfs quota off")
    policy_checks.require(workspace, "set-policy", "change the quota")
    connection, branch = workspace.connection, workspace.branch
    if not connection.call(quotas.set_limit(connection.database, branch.workspace_id, size)):
        raise PgfsError(f"{branch.workspace} is gone, or this role may not set its quota.", "pgfs workspaces")
    policy_checks.reload_mounts(branch)
    return quota(workspace)


def in_force(workspace: WorkspaceHandle) -> Quota | None:
    return workspace.connection.call(quotas.in_force(workspace.connection.database, workspace.branch.workspace_id))


def require_room(workspace: WorkspaceHandle, action: str) -> Quota | None:
    return workspace.connection.call(quotas.require_room(workspace.connection.database, workspace.branch, action))


class QuotaWriter:
    """Stores a command's chunks, and checks the quota again after each allowance of bytes. Threads may share it."""

    def __init__(
        self, workspace: WorkspaceHandle, store: Callable[[Mapping[bytes, Buffer], bool], None], action: str
    ) -> None:
        self._action = action
        self._workspace, self._store, self._lock = workspace, store, threading.Lock()
        catch_up(workspace.connection, workspace.branch.workspace_id)
        self._left = self._grant()

    def store(self, chunks: Mapping[bytes, Buffer], are_large: bool) -> None:
        if self._left is None:
            self._store(chunks, are_large)
            return
        with self._lock:
            part: dict[bytes, Buffer] = {}
            for digest, data in chunks.items():
                if self._left is not None and self._left <= 0:
                    self._store(part, are_large)
                    part, self._left = {}, self._grant()
                part[digest] = data
                if self._left is not None:
                    self._left -= len(data) + _CHUNK_ROW_BYTES
            self._store(part, are_large)

    def _grant(self) -> int | None:
        found = require_room(self._workspace, self._action)
        return allowance(found.limit, found.stored) if found and found.limit else None


def _limit(workspace: WorkspaceHandle) -> int | None:
    return workspace.connection.call(quotas.limit(workspace.connection.database, workspace.branch.workspace_id))


def _stored(workspace: WorkspaceHandle) -> int:
    return workspace.connection.call(quotas.stored_bytes(workspace.connection.database, workspace.branch.workspace_id))
