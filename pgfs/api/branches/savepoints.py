"""Creates savepoints."""

from collections.abc import Mapping
from contextlib import nullcontext
from datetime import datetime

from msgspec.structs import replace

from pgfs.api.attached import triggers
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError
from pgfs.model import names, paths, previews
from pgfs.model.savepoints import Savepoint, SavepointExtras


def savepoint(
    workspace: WorkspaceHandle,
    name: str | None = None,
    message: str | None = None,
    *,
    metadata: Mapping[str, object] | None = None,
    expires: datetime | str | None = None,
    attachments: Mapping[str, bytes] | None = None,
    processes: bool = False,
) -> Savepoint:
    """Gives the present tree a name. It copies nothing. `expires` is a time, or a duration such as "7d".

    With `processes`, it also saves the sandbox's processes, which a rollback or a fork then resumes. That needs CRIU.
    """
    workspace.require_writable()
    if name is not None:
        names.validate(name, "savepoint")
    message = None if message is None else paths.storable(message)
    warnings = triggers.take_snapshots(workspace)
    if not (metadata or expires is not None or attachments):
        return replace(_save(workspace, name, message, SavepointExtras(), processes), warnings=warnings)
    from pgfs.api.branches import savepoint_data

    with workspace.connection.pinning(workspace.branch.workspace_id, None) if attachments else nullcontext():
        extras = savepoint_data.extras(workspace, metadata or {}, expires, attachments or {})
        return replace(_save(workspace, name, message, extras, processes), warnings=warnings)


def savepoint_as_seen(workspace: WorkspaceHandle, expect: str, name: str | None, message: str | None) -> Savepoint:
    """Creates a savepoint only if the tree is still at the version that a person has looked at."""
    workspace.require_writable()
    if name is not None:
        names.validate(name, "savepoint")
    message, seen = message and paths.storable(message), previews.checked(expect)
    if not triggers.is_any_attached(workspace):
        return _save(workspace, name, message, SavepointExtras(), False, seen)
    from pgfs.history.edits.previews import require_current

    connection, head = workspace.connection, workspace.history().version("now")
    connection.call(require_current(connection.database, workspace.branch.workspace_id, seen, head))
    return savepoint(workspace, name, message)  # a snapshot moves the head


def _save(
    workspace: WorkspaceHandle,
    name: str | None,
    message: str | None,
    extras: SavepointExtras,
    processes: bool,
    expect: str | None = None,
) -> Savepoint:
    caller = workspace.caller()
    if saved := workspace.ask(protocol.Save(name, message, caller, extras, processes, expect), Savepoint):
        return saved
    if processes:
        raise PgfsError(f"{workspace.branch} is not mounted here, so it has no processes.", "leave out --processes")
    from pgfs.history import savepoints
    from pgfs.history.edits.previews import require_current

    with workspace.holding_lease("a savepoint") as lease:
        database, head = workspace.connection.database, lease.head.version
        workspace.connection.call(require_current(database, workspace.branch.workspace_id, expect, head))
        return workspace.connection.call(
            savepoints.create(database, workspace.branch, head, name, message, caller.actor, extras)
        )
