"""The Python API for asyncio and trio. Each call runs in a thread; one that has begun finishes even if cancelled."""

import asyncio
import functools
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

import pgfs
from pgfs.api.history import PathLike
from pgfs.api.public import Workspace as Blocking
from pgfs.model.log import LogEntry

__all__ = [
    "Workspace", "eject", "init", "install_service", "mount", "mount_all", "open", "service_status",
    "uninstall_service", "unmount", "unmount_all", "workspaces",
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
        async for batch in self._feed(path, actor, since, kinds=kinds, expand=expand):
            for entry in batch:
                yield entry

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
    run = _method(Blocking.run)
    import_ = _method(Blocking.import_)
    status = _method(Blocking.status)

    version = _method(Blocking.version)
    savepoints = _method(Blocking.savepoints)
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
    _feed = _stream(Blocking._feed)


@asynccontextmanager
async def open(
    directory: PathLike = ".", *, name: str | None = None, dsn: str | None = None
) -> AsyncIterator[Workspace]:
    """As pgfs.open(), for `async with`."""
    blocking = await _function(pgfs.open)(directory, name=name, dsn=dsn)
    try:
        yield Workspace(blocking)
    finally:
        with anyio.CancelScope(shield=True):
            await _function(blocking.close)()


mount = _function(pgfs.mount)
unmount = _function(pgfs.unmount)
mount_all = _function(pgfs.mount_all)
unmount_all = _function(pgfs.unmount_all)
init = _function(pgfs.init)
eject = _function(pgfs.eject)
workspaces = _function(pgfs.workspaces)
install_service = _function(pgfs.install_service)
uninstall_service = _function(pgfs.uninstall_service)
service_status = _function(pgfs.service_status)
