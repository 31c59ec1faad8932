"""The Python API for asyncio and trio.

Each call runs in a thread. A call that has begun runs to its end even if its task is cancelled.
"""

import asyncio
import functools
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread

import pgfs
from pgfs.api.edits import tree_editor
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.methods import Async, WorkspaceMethods
from pgfs.api.steps import step_journal
from pgfs.model.changes import Edit
from pgfs.model.history import LogEntry
from pgfs.model.paths import PathLike
from pgfs.model.steps import Step

__all__ = [
    "TreeEditor",
    "Workspace",
    "create",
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
    """A cancellation waits for the work. Otherwise the work could take effect after an atomic block was taken back."""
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
    function: Callable[Concatenate[WorkspaceHandle, P], R],
) -> Callable[Concatenate["Workspace", P], Coroutine[Any, Any, R]]:
    @functools.wraps(function)
    async def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await _function(function)(self._handle, *args, **kwargs)

    return method


def _stream(
    function: Callable[Concatenate[WorkspaceHandle, P], Iterator[R]],
) -> Callable[Concatenate["Workspace", P], AsyncIterator[R]]:
    @functools.wraps(function)
    async def method(self: "Workspace", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[R]:
        items = await _function(function)(self._handle, *args, **kwargs)
        while following := await anyio.to_thread.run_sync(lambda: list(islice(items, 1))):
            yield following[0]

    return method


def _of_editor(
    function: Callable[Concatenate[tree_editor.TreeEditor, P], R],
) -> Callable[Concatenate["TreeEditor", P], Coroutine[Any, Any, R]]:
    @functools.wraps(function)
    async def method(self: "TreeEditor", /, *args: P.args, **kwargs: P.kwargs) -> R:
        async with self._turn:
            return await _function(function)(self._tree, *args, **kwargs)

    return method


class TreeEditor:
    """The async form of pgfs.TreeEditor. Several tasks may use it at once."""

    def __init__(self, tree: tree_editor.TreeEditor) -> None:
        self._tree, self._turn = tree, anyio.Lock()

    @property
    def result(self) -> Edit | None:
        """The report, once the block has ended."""
        return self._tree.result

    write = _of_editor(tree_editor.TreeEditor.write)
    mkdir = _of_editor(tree_editor.TreeEditor.mkdir)
    remove = _of_editor(tree_editor.TreeEditor.remove)
    rename = _of_editor(tree_editor.TreeEditor.rename)
    copy = _of_editor(tree_editor.TreeEditor.copy)
    read = _of_editor(tree_editor.TreeEditor.read)
    exists = _of_editor(tree_editor.TreeEditor.exists)
    ls = _of_editor(tree_editor.TreeEditor.ls)


class Workspace(WorkspaceMethods[Async], call=_method, stream=_stream):
    """The async form of pgfs.Workspace, from pgfs.aio.open(). Its iterators are for `async for`."""

    @asynccontextmanager
    async def atomic(self) -> AsyncIterator[None]:
        """If the block raises or is cancelled, this actor's writes during the block are taken back."""
        block = await _function(pgfs.Workspace(self._handle).atomic)()
        await _function(block.__enter__)()
        try:
            yield
        except BaseException:
            with anyio.CancelScope(shield=True):
                await _function(block.__exit__)(*sys.exc_info())
            raise
        block.__exit__(None, None, None)

    @asynccontextmanager
    async def edit(self, *, force: bool = False) -> AsyncIterator[TreeEditor]:
        """As pgfs.Workspace.edit(). If the block raises or is cancelled, nothing is changed."""
        block = await _function(pgfs.Workspace(self._handle).edit)(force=force)
        opened: list[tree_editor.TreeEditor] = []
        try:
            await _in_thread(lambda: opened.append(block.__enter__()))
            yield TreeEditor(opened[0])
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            with anyio.CancelScope(shield=True):
                if opened:
                    await _function(block.__exit__)(*sys.exc_info())
            raise
        with anyio.CancelScope(shield=True):
            await _function(block.__exit__)(None, None, None)

    async def follow(
        self,
        path: PathLike | None = None,
        *,
        actor: str | None = None,
        since: str | None = None,
        kinds: Sequence[str] = (),
        expand: bool = False,
    ) -> AsyncIterator[LogEntry]:
        """Yields each new log entry, without end. It starts at the first iteration, or after `since`."""
        async for batch in self._feed(path, actor=actor, since=since, kinds=kinds, expand=expand):
            for entry in batch:
                yield entry

    async def follow_steps(self, *, after: int | None = None, all_branches: bool = False) -> AsyncIterator[Step]:
        """Yields each step when it begins and whenever its status changes. It starts at the first iteration."""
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
        """Records the block as one step, as pgfs.Workspace.step() does.

        If several steps are open in one thread, pgfs can tell their runs and edits apart, but not their plain writes.
        """
        handle, labels = self._handle, {"session": session, "model": model, "trace_id": trace_id}
        opened: list[step_journal.OpenStep] = []
        thread = threading.get_native_id()

        def begin() -> None:
            handle.find_daemon()
            opened.append(step_journal.begin_here(handle, tool, arguments, command, actor, prompt, labels, thread))

        failure = None
        try:
            await _in_thread(begin)
            with step_journal.inside(handle, opened[0]):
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
        """As pgfs.Workspace.supervise(). `judge` runs in this event loop, and may be async."""
        token = anyio.lowlevel.current_token()

        async def verdict(step: Step) -> str | None:
            answer = judge(step)
            return await answer if inspect.isawaitable(answer) else answer

        def ask(step: Step) -> str | None:
            return anyio.from_thread.run(verdict, step, token=token)

        block = await _function(pgfs.Workspace(self._handle).supervise)(ask, all_branches=all_branches)
        try:
            await _function(block.__enter__)()
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await _function(block.__exit__)(None, None, None)


def _opener(function: Callable[P, pgfs.Workspace]) -> Callable[P, AbstractAsyncContextManager[Workspace]]:
    @asynccontextmanager
    @functools.wraps(function)
    async def opened(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Workspace]:
        blocking = await _function(function)(*args, **kwargs)
        try:
            yield Workspace(blocking._handle)
        finally:
            with anyio.CancelScope(shield=True):
                await _function(blocking.close)()

    return opened


open = _opener(pgfs.open)
create = _opener(pgfs.create)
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
