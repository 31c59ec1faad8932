"""Creates a workspace without mounting it: an empty one, or a copy of a directory or a tar archive."""

import contextlib
import os
from pathlib import Path
from shlex import quote
from typing import IO

from pgfs import processes
from pgfs.api import discovery, identity
from pgfs.api.branches import savepoints
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.handle import WorkspaceHandle, closing_on_failure
from pgfs.api.mounts import encryption_keys
from pgfs.api.transfer import import_export
from pgfs.api.transfer.adoption import SAVEPOINT, free_name
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names, paths
from pgfs.model.objects import Bucket
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.transfers import Import, Move
from pgfs.store import workspaces
from pgfs.store.content import keyring, keys
from pgfs.upkeep.objects import configuration


def create(
    name: str | None,
    source: PathLike | IO[bytes] | None,
    dsn: str | None,
    encrypt: bool,
    key_file: PathLike | None,
    objects: Bucket | None,
    progress: Show,
) -> tuple[WorkspaceHandle, Import | None]:
    """The caller closes the handle. If the copy fails, the workspace is erased again."""
    identity.forbid_in_sandbox("create a workspace")
    if name is not None:
        names.validate(name, "workspace")
    if key_file is not None and not encrypt:
        raise encryption_keys.needs_encrypt()
    path = discovery.absolute(source) if isinstance(source, str | os.PathLike) else None
    if path and not path.exists():
        raise PgfsError(f"{path} does not exist.", "name a directory or a tar archive")
    key = encryption_keys.chosen_key(path or Path(os.devnull), encrypt, key_file)
    with closing_on_failure(connection := ServerConnection(chosen_dsn(dsn)).reusing()):
        call, database = connection.call, connection.database
        name = name or free_name(connection, path or Path(), None)
        site = call(configuration.tried(objects)) if objects else None
        branch = call(workspaces.create(database, name, identity.caller(), 0o777 & ~processes.umask(), key))
        if branch is None:
            hint = f"give another name, or use that one with -w {quote(name)} or pgfs.open(name={name!r})"
            raise PgfsError(f'There is a workspace named "{name}" already.', hint)
        workspace = WorkspaceHandle(connection, branch)
        try:
            if key:
                keyring.use(database, key)
                keys.remember(branch.workspace_uuid, key)
            if site:
                call(configuration.save(database, branch.workspace_id, site, None))
            copied = None if source is None else import_export.copy_in(workspace, "init", source, progress)
            savepoints.savepoint(workspace, SAVEPOINT, "As it was created")
        except BaseException:
            with contextlib.suppress(PgfsError):
                call(workspaces.discard_if_unused(database, branch.workspace_id))
            raise
    return workspace, copied


def init_unmounted(
    directory: PathLike,
    name: str | None,
    *,
    dsn: str | None = None,
    encrypt: bool = False,
    key_file: PathLike | None = None,
    objects: Bucket | None = None,
    progress: Show = unseen,
) -> Move:
    """`pgfs init --no-mount`."""
    if (path := discovery.absolute(directory)).is_file():
        raise UsageError(f"{path} is not a directory.", "name the project's directory")
    workspace, copied = create(name, path, dsn, encrypt, key_file, objects, progress)
    workspace.close()
    assert copied
    return Move(
        paths.from_disk(path), workspace.branch.workspace, names.MAIN, copied.edit.version or copied.edit.before,
        copied.entries, copied.bytes, None, SAVEPOINT, copied.omissions,
    )  # fmt: skip
