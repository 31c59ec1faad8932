"""What `import pgfs` offers: the service layer, without the parts that only pgfs's own front ends use."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, Self, TypeVar

from pgfs.api import (
    backups,
    bisecting,
    blame,
    collecting,
    deleting,
    drilling,
    encrypting,
    grep,
    guarding,
    hashing,
    log,
    mounting,
    objects,
    purging,
    quotas,
    reverting,
    reviewing,
    running,
    sandboxing,
    savepoints,
    status,
    steps,
    supervising,
    tenants,
    transfer,
    usage,
)
from pgfs.api.history import History
from pgfs.api.workspace import Workspace as Core
from pgfs.api.workspace import closing_on_failure, server_here
from pgfs.model.backups import RestoredBackup
from pgfs.model.log import LogEntry
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.reports import Mounting, WorkspaceSummary
from pgfs.model.retention import Deleted
from pgfs.model.steps import Step

P = ParamSpec("P")
R = TypeVar("R")


def _acting(function: Callable[Concatenate[Core, P], R]) -> Callable[Concatenate["Workspace", P], R]:
    @functools.wraps(function)
    def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> R:
        self._core.find_daemon()
        return function(self._core, *args, **kwargs)

    return method


def _reading(function: Callable[Concatenate[History, P], R]) -> Callable[Concatenate["Workspace", P], R]:
    @functools.wraps(function)
    def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(self._core.history(), *args, **kwargs)

    return method


class Workspace:
    """One branch of one workspace, from pgfs.open(). Each call sees all that was written before it."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pgfs.Workspace {self._core.branch}>"

    @property
    def name(self) -> str:
        """The workspace's."""
        return self._core.branch.workspace

    @property
    def branch(self) -> str:
        """The branch's name."""
        return self._core.branch.name

    def close(self) -> None:
        """Lets go of the database. Mounts stay."""
        self._core.close()

    def version(self, ref: str = "now") -> str:
        """A ref that will always mean the tree that this one means now."""
        return str(self._core.history().version(ref))

    def read(self, ref: str, path: PathLike) -> bytes:
        """A whole file, or a symlink's target."""
        return b"".join(self.cat(ref, path))

    def follow(
        self,
        path: PathLike | None = None,
        *,
        actor: str | None = None,
        since: str | None = None,
        kinds: Sequence[str] = (),
        expand: bool = False,
    ) -> Iterator[LogEntry]:
        """The log as it grows, without end: from this call on, or from `since`."""
        batches = self._feed(path, actor=actor, since=since, kinds=kinds, expand=expand)
        return (entry for batch in batches for entry in batch)

    def follow_steps(self, *, after: int | None = None, all_branches: bool = False) -> Iterator[Step]:
        """Each step when it is first seen and whenever its status changes, without end: from this call on."""
        return (step for batch in self._step_feed(after, all_branches) for step in batch)

    savepoint = _acting(Core.savepoint)
    rollback = _acting(Core.rollback)
    restore = _acting(Core.restore)
    undo = _acting(Core.undo)
    redo = _acting(Core.redo)
    atomic = _acting(Core.atomic)
    fork = _acting(Core.fork)
    merge = _acting(Core.merge)
    branches = _acting(Core.branches)
    delete_savepoint = _acting(Core.delete_savepoint)
    delete_branch = _acting(Core.delete_branch)
    delete = _acting(Core.delete)
    deleted_branches = _acting(deleting.deleted_branches)
    undelete_branch = _acting(deleting.undelete_branch)
    gc = _acting(collecting.gc)
    retention = _acting(collecting.retention)
    set_retention = _acting(collecting.set_retention)
    purge = _acting(purging.purge)
    run = _acting(running.run)
    processes = _acting(sandboxing.processes)
    stop = _acting(sandboxing.stop)
    import_ = _acting(transfer.import_)
    status = _acting(status.status)
    quota = _acting(quotas.quota)
    set_quota = _acting(quotas.set_quota)
    set_objects = _acting(objects.set_objects)
    move_objects = _acting(objects.move_objects)
    stop_objects = _acting(objects.stop_objects)
    claim_objects = _acting(objects.claim_objects)
    objects = _acting(objects.objects)
    step = _acting(steps.step)
    add_effect = _acting(steps.add_effect)
    revert = _acting(reverting.revert)
    replay = _acting(reverting.replay)
    bisect = _acting(bisecting.bisect)
    review = _acting(reviewing.review)
    supervise = _acting(supervising.supervise)
    policy = _acting(guarding.policy)
    set_policy = _acting(guarding.set_policy)
    approvals = _acting(guarding.approvals)
    approve = _acting(guarding.approve)
    decisions = _acting(guarding.decisions)
    create_token = _acting(tenants.create_token)
    tokens = _acting(tenants.tokens)
    revoke_token = _acting(tenants.revoke_token)
    backup = _acting(backups.create)
    drill = _acting(drilling.drill)
    drills = _acting(drilling.drills)

    effects = _reading(steps.effects)
    _step_feed = _reading(steps.feed)
    steps = _reading(steps.steps)
    attachment = _reading(savepoints.attachment)
    savepoints = _reading(History.savepoints)
    diff = _reading(History.diff)
    patches = _reading(History.patches)
    ls = _reading(History.ls)
    cat = _reading(History.cat)
    check = _reading(History.check)
    deleted = _reading(log.deleted)
    _feed = _reading(log.follow)
    log = _reading(log.log)
    du = _reading(usage.du)
    blame = _reading(blame.blame)
    grep = _reading(grep.grep)
    hash = _reading(hashing.tree_hash)
    export = _reading(transfer.export)


def open(
    directory: PathLike = ".", *, name: str | None = None, dsn: str | None = None, key_file: PathLike | None = None
) -> Workspace:
    """The branch that is mounted at or above the directory, or else `name`, as WORKSPACE or WORKSPACE/BRANCH.

    Paths are then relative to the directory, or with `name` to the tree's root.
    """
    core = Core.open(directory, name, dsn)
    if key_file is not None:
        with closing_on_failure(core.connection):
            encrypting.use_key_file(core.connection, core.branch, key_file)
    return Workspace(core)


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
    """Creates the directory and the workspace as needed, and returns when the mount is usable."""
    options = ("allow_other",) * allow_other
    return mounting.mount(
        directory, name, at=at, read_only=read_only, dsn=dsn, options=options, encrypt=encrypt, key_file=key_file
    )


def workspaces(*, dsn: str | None = None) -> list[WorkspaceSummary]:
    """Those on the server."""
    with server_here(os.curdir, dsn) as connection:
        return status.summaries(connection)


def deleted_workspaces(*, dsn: str | None = None) -> list[Deleted]:
    """Those on the server that can still be brought back, newest first."""
    with server_here(os.curdir, dsn) as connection:
        return deleting.deleted_workspaces(connection)


def undelete_workspace(name: str, *, new_name: str | None = None, dsn: str | None = None) -> str:
    """Brings back the workspace of that name that was deleted last. Returns its name."""
    with server_here(os.curdir, dsn) as connection:
        return deleting.undelete_workspace(connection, name, new_name)


def restore_backup(
    *sources: backups.Source, name: str | None = None, dsn: str | None = None, progress: Show = unseen
) -> RestoredBackup:
    """Makes a new workspace from a full backup and its increments, in order. It appears whole and checked, or not."""
    with server_here(os.curdir, dsn) as connection:
        return backups.restore(connection, sources, name, progress)
