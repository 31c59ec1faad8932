"""The data that a savepoint can carry besides its tree: metadata, an expiry time and attachments."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import UsageError
from pgfs.history import attachments
from pgfs.model import paths
from pgfs.model.savepoints import SavepointExtras
from pgfs.util import durations

if TYPE_CHECKING:  # it imports asyncpg, which is slow
    from pgfs.api.history import History

_LARGEST_METADATA = 64 << 10


def extras(
    workspace: WorkspaceHandle,
    metadata: Mapping[str, object],
    expires: datetime | str | None,
    files: Mapping[str, bytes],
) -> SavepointExtras:
    """Checks the data, and stores the attachments' content."""
    text, expires_at, connection = _metadata(metadata), expiry(expires), workspace.connection
    if not files:
        return SavepointExtras(text, expires_at)
    from pgfs.api.limits import quotas

    quotas.require_room(workspace, "a savepoint with attachments")
    if disk := connection.database.disk:
        disk.require(sum(map(len, files.values())), "A savepoint with these attachments")
    stored = connection.call(attachments.store(connection.database, workspace.branch.workspace_id, files))
    return SavepointExtras(text, expires_at, stored)


def attachment(history: "History", savepoint: str, name: str) -> bytes:
    """The content of a savepoint's attachment. A fork can read the attachments of the savepoints that it inherited."""
    pieces = attachments.read(
        history.connection.database, history.branch, paths.storable(savepoint), paths.storable(name)
    )
    return b"".join(history.connection.iterate(pieces))


def _metadata(metadata: Mapping[str, object]) -> str:
    try:
        text = json.dumps(dict(metadata), allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The metadata is not JSON: {error}.", "give other bytes as an attachment") from None
    if size > _LARGEST_METADATA or "\\u0000" in text.replace("\\\\", ""):
        raise UsageError(f"Metadata may have {_LARGEST_METADATA >> 10} KiB, and no NUL.", "give more as an attachment")
    return text


def expiry(expires: datetime | str | None) -> datetime | None:
    if not isinstance(expires, str):
        return expires and expires.astimezone(UTC)
    try:
        if expires[4:5] == "-":
            return datetime.fromisoformat(expires).astimezone(UTC)
        return datetime.now(UTC) + timedelta(seconds=durations.seconds(expires))
    except (ValueError, OverflowError):
        raise UsageError(f'"{expires}" is not a time or a duration.', "write 7d, or 2027-01-31 12:00") from None
