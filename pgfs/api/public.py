"""pgfs.Workspace, and the functions of `import pgfs` whose signatures differ from those of their service functions."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Concatenate, ParamSpec, Self, TypeVar

from pgfs.api.branches import deletion
from pgfs.api.edits import merge_restore_undo, tree_editor
from pgfs.api.handle import WorkspaceHandle, closing_on_failure, server_here
from pgfs.api.methods import Blocking, WorkspaceMethods, on_handle
from pgfs.api.monitoring import status
from pgfs.api.mounts import encryption_keys, mounting
from pgfs.api.steps import step_journal, supervision
from pgfs.api.transfer import backups, creation
from pgfs.model.backups import RestoredBackup
from pgfs.model.branches import WorkspaceSummary
from pgfs.model.history import LogEntry
from pgfs.model.mounts import Mounting
from pgfs.model.objects import Bucket
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.retention import Deleted
from pgfs.model.steps import Step

P = ParamSpec("P")
R = TypeVar("R")


def _method(function: Callable[Concatenate[WorkspaceHandle, P], R]) -> Callable[Concatenate["Workspace", P], R]:
    @functools.wraps(function)
    def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(self._handle, *args, **kwargs)

    return method


class Workspace(WorkspaceMethods[Blocking], call=_method, stream=_method):
    """One branch of one workspace, from pgfs.open(). Each call sees everything that was written before it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pgfs.Workspace {self._handle.branch}>"

    def close(self) -> None:
        """Closes the connection to the database. Mounts keep running."""
        self._handle.close()

    def follow(
        self,
        path: PathLike | None = None,
        *,
        actor: str | None = None,
        since: str | None = None,
        kinds: Sequence[str] = (),
        expand: bool = False,
    ) -> Iterator[LogEntry]:
        """Yields each new log entry, without end. It starts at this call, or after `since`."""
        batches = self._feed(path, actor=actor, since=since, kinds=kinds, expand=expand)
        return (entry for batch in batches for entry in batch)

    def follow_steps(self, *, after: int | None = None, all_branches: bool = False) -> Iterator[Step]:
        """Yields each step when it begins and whenever its status changes, without end. It starts at this call."""
        return (step for batch in self._step_feed(after, all_branches) for step in batch)

    atomic = _method(on_handle(merge_restore_undo.atomic))
    edit = _method(on_handle(tree_editor.edit))
    step = _method(on_handle(step_journal.step))
    supervise = _method(on_handle(supervision.supervise))


def open(
    directory: PathLike = ".", *, name: str | None = None, dsn: str | None = None, key_file: PathLike | None = None
) -> Workspace:
    """Opens the branch that is mounted at or above the directory, or else `name`, as WORKSPACE or WORKSPACE/BRANCH.

    Paths are then relative to the directory. With `name`, they are relative to the tree's root.
    """
    handle = WorkspaceHandle.open(directory, name, dsn)
    if key_file is not None:
        with closing_on_failure(handle.connection):
            encryption_keys.use_key_file(handle.connection, handle.branch, key_file)
    return Workspace(handle)


def create(
    name: str,
    source: PathLike | IO[bytes] | None = None,
    *,
    dsn: str | None = None,
    encrypt: bool = False,
    key_file: PathLike | None = None,
    objects: Bucket | None = None,
    progress: Show = unseen,
) -> Workspace:
    """Creates a workspace without mounting it, and opens it. The savepoint "init" has its first tree.

    That tree is empty, or a copy of `source`: a directory, a tar file or a tar stream. The source is left as it is.
    """
    return Workspace(creation.create(name, source, dsn, encrypt, key_file, objects, progress)[0])


def mount(
    directory: PathLike,
    name: str | None = None,
    *,
    at: str | None = None,
    read_only: bool = False,
    dsn: str | None = None,
    allow_other: bool = False,
    encrypt: bool = False,
    key_file: PathLike | None = None,
) -> Mounting:
    """Mounts a branch, and returns when the mount is usable. Creates the directory and the workspace if needed."""
    options = ("allow_other",) * allow_other
    return mounting.mount(
        directory, name, at=at, read_only=read_only, dsn=dsn, options=options, encrypt=encrypt, key_file=key_file
    )


def workspaces(*, dsn: str | None = None) -> list[WorkspaceSummary]:
    """The workspaces on the server."""
    with server_here(os.curdir, dsn) as connection:
        return status.summaries(connection)


def deleted_workspaces(*, dsn: str | None = None) -> list[Deleted]:
    """The deleted workspaces that can still be brought back, newest first."""
    with server_here(os.curdir, dsn) as connection:
        return deletion.deleted_workspaces(connection)


def undelete_workspace(name: str, *, new_name: str | None = None, dsn: str | None = None) -> str:
    """Brings back the workspace of that name that was deleted last. Returns its name."""
    with server_here(os.curdir, dsn) as connection:
        return deletion.undelete_workspace(connection, name, new_name)


def restore_backup(
    *sources: backups.Source, name: str | None = None, dsn: str | None = None, progress: Show = unseen
) -> RestoredBackup:
    """Makes a new workspace from a full backup and its incremental backups, oldest first.

    The workspace appears only once it is complete and has been checked.
    """
    with server_here(os.curdir, dsn) as connection:
        return backups.restore(connection, sources, name, progress)
