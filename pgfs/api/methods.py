"""The one list of the methods that pgfs.Workspace and pgfs.aio.Workspace share.

To add a method, write a service function whose first parameter is a WorkspaceHandle or a History, and give it a line
in WorkspaceMethods. Both classes then have it, with that function's signature and docstring.
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from pgfs.api import policy_checks
from pgfs.api.admin import garbage_collection, objects, purges, tenants, usage
from pgfs.api.branches import deletion, forks, rollbacks, savepoint_data, savepoints
from pgfs.api.databases import attachment, catalog, queries
from pgfs.api.databases.diff import diff_database
from pgfs.api.databases.restore import restore_database
from pgfs.api.edits import merge_restore_undo, revert_replay, tree_editor
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.limits import quotas
from pgfs.api.monitoring import status
from pgfs.api.reading import blame, grep, hashes, log, task_summaries
from pgfs.api.runs import bisect_runner, branch_review, restore_drills, run_command
from pgfs.api.steps import sandbox_jobs, step_journal
from pgfs.api.transfer import backups, git_export, import_export
from pgfs.model.paths import PathLike

P = ParamSpec("P")
R = TypeVar("R")

Blocking = Literal["blocking"]
Async = Literal["async"]
Mode = TypeVar("Mode", Blocking, Async)


class Method(Generic[P, R]):
    """A method that returns one result. In pgfs.aio it is a coroutine function."""

    def __init__(self, function: Callable[Concatenate[WorkspaceHandle, P], R]) -> None:
        self.function = function

    if TYPE_CHECKING:  # the types of the functions that WorkspaceMethods.__init_subclass__ makes

        @overload
        def __get__(self, instance: "WorkspaceMethods[Blocking]", owner: Any) -> Callable[P, R]: ...
        @overload
        def __get__(self, instance: "WorkspaceMethods[Async]", owner: Any) -> Callable[P, Coroutine[Any, Any, R]]: ...
        @overload
        def __get__(
            self, instance: None, owner: "type[WorkspaceMethods[Blocking]]"
        ) -> Callable[Concatenate[Any, P], R]: ...
        @overload
        def __get__(
            self, instance: None, owner: "type[WorkspaceMethods[Async]]"
        ) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]: ...
        def __get__(self, instance: Any, owner: Any) -> Any: ...


class IteratorMethod(Generic[P, R]):
    """A method that returns an iterator. In pgfs.aio it returns an async iterator."""

    def __init__(self, function: Callable[Concatenate[WorkspaceHandle, P], Iterator[R]]) -> None:
        self.function = function

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: "WorkspaceMethods[Blocking]", owner: Any) -> Callable[P, Iterator[R]]: ...
        @overload
        def __get__(self, instance: "WorkspaceMethods[Async]", owner: Any) -> Callable[P, AsyncIterator[R]]: ...
        @overload
        def __get__(
            self, instance: None, owner: "type[WorkspaceMethods[Blocking]]"
        ) -> Callable[Concatenate[Any, P], Iterator[R]]: ...
        @overload
        def __get__(
            self, instance: None, owner: "type[WorkspaceMethods[Async]]"
        ) -> Callable[Concatenate[Any, P], AsyncIterator[R]]: ...
        def __get__(self, instance: Any, owner: Any) -> Any: ...


def on_handle(function: Callable[Concatenate[WorkspaceHandle, P], R]) -> Callable[Concatenate[WorkspaceHandle, P], R]:
    """Looks for the branch's daemon before each call, since a program may keep its workspace open across mounts."""

    @functools.wraps(function)
    def call(handle: WorkspaceHandle, /, *args: P.args, **kwargs: P.kwargs) -> R:
        handle.find_daemon()
        return function(handle, *args, **kwargs)

    return call


def _on_history(function: Callable[Concatenate[History, P], R]) -> Callable[Concatenate[WorkspaceHandle, P], R]:
    """Gives each call a new History, so that the call sees all earlier writes."""

    @functools.wraps(function)
    def call(handle: WorkspaceHandle, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(handle.history(), *args, **kwargs)

    return call


def _version(history: History, ref: str = "now") -> str:
    """The version that `ref` names now. Unlike a ref such as "now", a version always names the same tree."""
    return str(history.version(ref))


def _read(workspace: WorkspaceHandle, ref: str, path: PathLike) -> bytes:
    """The whole content of a file at `ref`, or a symlink's target."""
    return b"".join(workspace.history(only_now=ref == "now").cat(ref, path))


class WorkspaceMethods(Generic[Mode]):
    """The base of both public classes. Each passes two functions that turn the entries below into real methods.

    The context managers (atomic, edit, step, supervise) and the endless feeds (follow, follow_steps) are not listed
    here, because their async forms need code of their own.
    """

    def __init__(self, handle: WorkspaceHandle) -> None:
        self._handle = handle

    def __init_subclass__(
        cls, call: Callable[[Any], object] | None = None, stream: Callable[[Any], object] | None = None
    ) -> None:
        super().__init_subclass__()
        if call and stream:  # a user's own subclass just inherits
            for name, member in vars(WorkspaceMethods).items():
                if isinstance(member, Method | IteratorMethod):
                    setattr(cls, name, (call if isinstance(member, Method) else stream)(member.function))

    @property
    def name(self) -> str:
        """The workspace's name."""
        return self._handle.branch.workspace

    @property
    def branch(self) -> str:
        """The branch's name."""
        return self._handle.branch.name

    savepoint = Method(on_handle(savepoints.savepoint))
    rollback = Method(on_handle(rollbacks.rollback))
    write = Method(on_handle(tree_editor.write))
    mkdir = Method(on_handle(tree_editor.mkdir))
    remove = Method(on_handle(tree_editor.remove))
    rename = Method(on_handle(tree_editor.rename))
    restore = Method(on_handle(merge_restore_undo.restore))
    undo = Method(on_handle(merge_restore_undo.undo))
    redo = Method(on_handle(merge_restore_undo.redo))
    fork = Method(on_handle(forks.fork))
    merge = Method(on_handle(merge_restore_undo.merge))
    branches = Method(on_handle(forks.list_branches))
    delete_savepoint = Method(on_handle(deletion.delete_savepoint))
    delete_branch = Method(on_handle(deletion.delete_branch))
    delete = Method(on_handle(deletion.delete_workspace))
    deleted_branches = Method(on_handle(deletion.deleted_branches))
    undelete_branch = Method(on_handle(deletion.undelete_branch))
    gc = Method(on_handle(garbage_collection.gc))
    retention = Method(on_handle(garbage_collection.retention))
    set_retention = Method(on_handle(garbage_collection.set_retention))
    purge = Method(on_handle(purges.purge))
    run = Method(on_handle(run_command.run))
    processes = Method(on_handle(sandbox_jobs.processes))
    stop = Method(on_handle(sandbox_jobs.stop))
    import_ = Method(on_handle(import_export.import_))
    export_git_branch = Method(on_handle(git_export.export_git_branch))
    create_database = Method(on_handle(catalog.create_database))
    attach_database = Method(on_handle(attachment.attach_database))
    databases = Method(on_handle(catalog.list_databases))
    database_url = Method(on_handle(catalog.database_url))
    remove_database = Method(on_handle(catalog.remove_database))
    query_database = Method(on_handle(queries.query_database))
    diff_database = Method(_on_history(diff_database))
    restore_database = Method(on_handle(restore_database))
    status = Method(on_handle(status.status))
    quota = Method(on_handle(quotas.quota))
    set_quota = Method(on_handle(quotas.set_quota))
    set_objects = Method(on_handle(objects.set_objects))
    move_objects = Method(on_handle(objects.move_objects))
    stop_objects = Method(on_handle(objects.stop_objects))
    claim_objects = Method(on_handle(objects.claim_objects))
    objects = Method(on_handle(objects.objects))
    add_effect = Method(on_handle(step_journal.add_effect))
    revert = Method(on_handle(revert_replay.revert))
    replay = Method(on_handle(revert_replay.replay))
    bisect = Method(on_handle(bisect_runner.bisect))
    review = Method(on_handle(branch_review.review))
    policy = Method(on_handle(policy_checks.policy))
    set_policy = Method(on_handle(policy_checks.set_policy))
    approvals = Method(on_handle(policy_checks.approvals))
    approve = Method(on_handle(policy_checks.approve))
    decisions = Method(on_handle(policy_checks.decisions))
    create_token = Method(on_handle(tenants.create_token))
    tokens = Method(on_handle(tenants.tokens))
    revoke_token = Method(on_handle(tenants.revoke_token))
    backup = Method(on_handle(backups.create))
    drill = Method(on_handle(restore_drills.drill))
    drills = Method(on_handle(restore_drills.drills))

    version = Method(_on_history(_version))
    read = Method(_read)
    effects = Method(_on_history(step_journal.effects))
    steps = Method(_on_history(step_journal.steps))
    tasks = Method(_on_history(task_summaries.tasks))
    attachment = Method(_on_history(savepoint_data.attachment))
    savepoints = Method(_on_history(History.savepoints))
    diff = Method(_on_history(History.diff))
    ls = Method(_on_history(History.ls))
    check = Method(_on_history(History.check))
    du = Method(_on_history(usage.du))
    blame = Method(_on_history(blame.blame))
    hash = Method(_on_history(hashes.tree_hash))
    export = Method(_on_history(import_export.export))

    patches = IteratorMethod(_on_history(History.patches))
    cat = IteratorMethod(_on_history(History.cat))
    deleted = IteratorMethod(_on_history(log.deleted))
    _feed = IteratorMethod(_on_history(log.follow))
    _step_feed = IteratorMethod(_on_history(step_journal.feed))
    log = IteratorMethod(_on_history(log.log))
    reads = IteratorMethod(_on_history(step_journal.reads))
    grep = IteratorMethod(_on_history(grep.grep))
