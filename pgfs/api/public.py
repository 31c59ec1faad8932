"""What `import pgfs` offers: the service layer, without the parts that only pgfs's own front ends use."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, Self, TypeVar

from pgfs.api.admin import (
    backups,
    encryption_keys,
    garbage_collection,
    objects,
    purges,
    quotas,
    restore_drills,
    tenants,
    usage,
)
from pgfs.api.branches import deletion, savepoint_data
from pgfs.api.edits import import_export, revert_replay
from pgfs.api.monitoring import status
from pgfs.api.mounts import mounting
from pgfs.api.reading import blame, grep, hashes, log
from pgfs.api.reading.history import History
from pgfs.api.steps import bisect_runner, branch_review, policy_checks, runs, sandbox_jobs, step_journal, supervision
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
    deleted_branches = _acting(deletion.deleted_branches)
    undelete_branch = _acting(deletion.undelete_branch)
    gc = _acting(garbage_collection.gc)
    retention = _acting(garbage_collection.retention)
    set_retention = _acting(garbage_collection.set_retention)
    purge = _acting(purges.purge)
    run = _acting(runs.run)
    processes = _acting(sandbox_jobs.processes)
    stop = _acting(sandbox_jobs.stop)
    import_ = _acting(import_export.import_)
    status = _acting(status.status)
    quota = _acting(quotas.quota)
    set_quota = _acting(quotas.set_quota)
    set_objects = _acting(objects.set_objects)
    move_objects = _acting(objects.move_objects)
    stop_objects = _acting(objects.stop_objects)
    claim_objects = _acting(objects.claim_objects)
    objects = _acting(objects.objects)
    step = _acting(step_journal.step)
    add_effect = _acting(step_journal.add_effect)
    revert = _acting(revert_replay.revert)
    replay = _acting(revert_replay.replay)
    bisect = _acting(bisect_runner.bisect)
    review = _acting(branch_review.review)
    supervise = _acting(supervision.supervise)
    policy = _acting(policy_checks.policy)
    set_policy = _acting(policy_checks.set_policy)
    approvals = _acting(policy_checks.approvals)
    approve = _acting(policy_checks.approve)
    decisions = _acting(policy_checks.decisions)
    create_token = _acting(tenants.create_token)
    tokens = _acting(tenants.tokens)
    revoke_token = _acting(tenants.revoke_token)
    backup = _acting(backups.create)
    drill = _acting(restore_drills.drill)
    drills = _acting(restore_drills.drills)

    effects = _reading(step_journal.effects)
    _step_feed = _reading(step_journal.feed)
    steps = _reading(step_journal.steps)
    attachment = _reading(savepoint_data.attachment)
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
    hash = _reading(hashes.tree_hash)
    export = _reading(import_export.export)


def open(
    directory: PathLike = ".", *, name: str | None = None, dsn: str | None = None, key_file: PathLike | None = None
) -> Workspace:
    """The branch that is mounted at or above the directory, or else `name`, as WORKSPACE or WORKSPACE/BRANCH.

    Paths are then relative to the directory, or with `name` to the tree's root.
    """
    core = Core.open(directory, name, dsn)
    if key_file is not None:
        with closing_on_failure(core.connection):
            encryption_keys.use_key_file(core.connection, core.branch, key_file)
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
        return deletion.deleted_workspaces(connection)


def undelete_workspace(name: str, *, new_name: str | None = None, dsn: str | None = None) -> str:
    """Brings back the workspace of that name that was deleted last. Returns its name."""
    with server_here(os.curdir, dsn) as connection:
        return deletion.undelete_workspace(connection, name, new_name)


def restore_backup(
    *sources: backups.Source, name: str | None = None, dsn: str | None = None, progress: Show = unseen
) -> RestoredBackup:
    """Makes a new workspace from a full backup and its increments, in order. It appears whole and checked, or not."""
    with server_here(os.curdir, dsn) as connection:
        return backups.restore(connection, sources, name, progress)
