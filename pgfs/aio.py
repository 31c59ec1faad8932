"""The Python API for asyncio and trio. Each call runs in a thread; one that has begun finishes even if cancelled."""

import asyncio
import functools
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread

import pgfs
from pgfs.api.public import Workspace as Blocking
from pgfs.api.steps import step_journal
from pgfs.model.log import LogEntry
from pgfs.model.paths import PathLike
from pgfs.model.steps import Step

__all__ = [
    "Workspace",
    "create_key",
    "deleted_workspaces",
    "eject",
    "init",
    "install_service",
    "mount",
    "mount_all",
    "open",
    "restore_backup",
    "service_status",
    "undelete_workspace",
    "uninstall_service",
    "unmount",
    "unmount_all",
    "verify_backup",
    "workspaces",
]  # fmt: skip

P = ParamSpec("P")
R = TypeVar("R")


async def _in_thread(work: Callable[[], R]) -> R:
    """A cancellation waits for the work, which would otherwise land after an atomic block was taken back."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return await anyio.to_thread.run_sync(work)
    # anyio holds back its own cancellations, but not those of asyncio.timeout() or Task.cancel().
    await anyio.lowlevel.checkpoint_if_cancelled()
    task = asyncio.create_task(anyio.to_thread.run_sync(work))
    with anyio.CancelScope(shield=True):
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            raise
    return task.result()


def _function(function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return await _in_thread(lambda: function(*args, **kwargs))

    return call


def _method(
    function: Callable[Concatenate[Blocking, P], R],
) -> Callable[Concatenate["Workspace", P], Coroutine[Any, Any, R]]:
    @functools.wraps(function)
    async def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await _function(function)(self._blocking, *args, **kwargs)

    return method


def _stream(
    function: Callable[Concatenate[Blocking, P], Iterator[R]],
) -> Callable[Concatenate["Workspace", P], AsyncIterator[R]]:
    @functools.wraps(function)
    async def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[R]:
        items = await _function(function)(self._blocking, *args, **kwargs)
        while following := await anyio.to_thread.run_sync(lambda: list(islice(items, 1))):
            yield following[0]

    return method


class Workspace:
    """As pgfs.Workspace, from pgfs.aio.open(). What gives an iterator there is for `async for` here."""

    def __init__(self, blocking: Blocking) -> None:
        self._blocking = blocking

    @property
    def name(self) -> str:
        return self._blocking.name

    @property
    def branch(self) -> str:
        return self._blocking.branch

    @asynccontextmanager
    async def atomic(self) -> AsyncIterator[None]:
        """If the block raises or is cancelled, what this actor wrote during it is taken back."""
        block = await _function(self._blocking.atomic)()
        await _function(block.__enter__)()
        try:
            yield
        except BaseException:
            with anyio.CancelScope(shield=True):
                await _function(block.__exit__)(*sys.exc_info())
            raise
        block.__exit__(None, None, None)

    async def follow(
        self,
        path: PathLike | None = None,
        *,
        actor: str | None = None,
        since: str | None = None,
        kinds: Sequence[str] = (),
        expand: bool = False,
    ) -> AsyncIterator[LogEntry]:
        """The log as it grows, without end: from the first iteration on, or from `since`."""
        async for batch in self._feed(path, actor=actor, since=since, kinds=kinds, expand=expand):
            for entry in batch:
                yield entry

    async def follow_steps(self, *, after: int | None = None, all_branches: bool = False) -> AsyncIterator[Step]:
        """Each step when it is first seen and whenever its status changes, from the first iteration on."""
        async for batch in self._step_feed(after, all_branches):
            for step in batch:
                yield step

    @asynccontextmanager
    async def step(
        self,
        tool: str,
        arguments: object = None,
        *,
        command: str | None = None,
        actor: str | None = None,
        session: str | None = None,
        prompt: str | None = None,
        model: str | None = None,
        trace_id: str | None = None,
    ) -> AsyncIterator[step_journal.OpenStep]:
        """Of steps that are open at once in one thread, only their runs and edits can be told apart."""
        core, labels = self._blocking._core, {"session": session, "model": model, "trace_id": trace_id}
        opened: list[step_journal.OpenStep] = []
        thread = threading.get_native_id()

        def begin() -> None:
            core.find_daemon()
            opened.append(step_journal.begin_here(core, tool, arguments, command, actor, prompt, labels, thread))

        failure = None
        try:
            await _in_thread(begin)
            with step_journal.entered(core, opened[0]):
                yield opened[0]
        except BaseException as error:
            failure = error
            raise
        finally:
            with anyio.CancelScope(shield=True):
                for each in opened:
                    await _function(step_journal.end_here)(each, failure)

    @asynccontextmanager
    async def supervise(
        self, judge: Callable[[Step], Awaitable[str | None] | str | None], *, all_branches: bool = False
    ) -> AsyncIterator[None]:
        """`judge` runs in this event loop, and may be async."""
        token = anyio.lowlevel.current_token()

        async def verdict(step: Step) -> str | None:
            answer = judge(step)
            return await answer if inspect.isawaitable(answer) else answer

        def ask(step: Step) -> str | None:
            return anyio.from_thread.run(verdict, step, token=token)

        block = await _function(self._blocking.supervise)(ask, all_branches=all_branches)
        try:
            await _function(block.__enter__)()
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await _function(block.__exit__)(None, None, None)

    savepoint = _method(Blocking.savepoint)
    rollback = _method(Blocking.rollback)
    restore = _method(Blocking.restore)
    undo = _method(Blocking.undo)
    redo = _method(Blocking.redo)
    fork = _method(Blocking.fork)
    merge = _method(Blocking.merge)
    branches = _method(Blocking.branches)
    delete_savepoint = _method(Blocking.delete_savepoint)
    delete_branch = _method(Blocking.delete_branch)
    delete = _method(Blocking.delete)
    deleted_branches = _method(Blocking.deleted_branches)
    undelete_branch = _method(Blocking.undelete_branch)
    processes = _method(Blocking.processes)
    stop = _method(Blocking.stop)
    gc = _method(Blocking.gc)
    retention = _method(Blocking.retention)
    set_retention = _method(Blocking.set_retention)
    purge = _method(Blocking.purge)
    run = _method(Blocking.run)
    import_ = _method(Blocking.import_)
    status = _method(Blocking.status)
    du = _method(Blocking.du)
    quota = _method(Blocking.quota)
    set_quota = _method(Blocking.set_quota)
    objects = _method(Blocking.objects)
    set_objects = _method(Blocking.set_objects)
    move_objects = _method(Blocking.move_objects)
    stop_objects = _method(Blocking.stop_objects)
    claim_objects = _method(Blocking.claim_objects)
    add_effect = _method(Blocking.add_effect)
    revert = _method(Blocking.revert)
    replay = _method(Blocking.replay)
    bisect = _method(Blocking.bisect)
    review = _method(Blocking.review)
    policy = _method(Blocking.policy)
    set_policy = _method(Blocking.set_policy)
    approvals = _method(Blocking.approvals)
    approve = _method(Blocking.approve)
    decisions = _method(Blocking.decisions)
    create_token = _method(Blocking.create_token)
    tokens = _method(Blocking.tokens)
    revoke_token = _method(Blocking.revoke_token)
    backup = _method(Blocking.backup)
    drill = _method(Blocking.drill)
    drills = _method(Blocking.drills)

    version = _method(Blocking.version)
    savepoints = _method(Blocking.savepoints)
    attachment = _method(Blocking.attachment)
    steps = _method(Blocking.steps)
    effects = _method(Blocking.effects)
    diff = _method(Blocking.diff)
    ls = _method(Blocking.ls)
    read = _method(Blocking.read)
    check = _method(Blocking.check)
    blame = _method(Blocking.blame)
    hash = _method(Blocking.hash)
    export = _method(Blocking.export)

    patches = _stream(Blocking.patches)
    cat = _stream(Blocking.cat)
    log = _stream(Blocking.log)
    deleted = _stream(Blocking.deleted)
    grep = _stream(Blocking.grep)
    _step_feed = _stream(Blocking._step_feed)
    _feed = _stream(Blocking._feed)


@asynccontextmanager
async def open(
    directory: PathLike = ".", *, name: str | None = None, dsn: str | None = None, key_file: PathLike | None = None
) -> AsyncIterator[Workspace]:
    """As pgfs.open(), for `async with`."""
    blocking = await _function(pgfs.open)(directory, name=name, dsn=dsn, key_file=key_file)
    try:
        yield Workspace(blocking)
    finally:
        with anyio.CancelScope(shield=True):
            await _function(blocking.close)()


mount = _function(pgfs.mount)
unmount = _function(pgfs.unmount)
mount_all = _function(pgfs.mount_all)
unmount_all = _function(pgfs.unmount_all)
create_key = _function(pgfs.create_key)
init = _function(pgfs.init)
eject = _function(pgfs.eject)
workspaces = _function(pgfs.workspaces)
deleted_workspaces = _function(pgfs.deleted_workspaces)
undelete_workspace = _function(pgfs.undelete_workspace)
restore_backup = _function(pgfs.restore_backup)
verify_backup = _function(pgfs.verify_backup)
install_service = _function(pgfs.install_service)
uninstall_service = _function(pgfs.uninstall_service)
service_status = _function(pgfs.service_status)
