"""Borrows the right to append to a branch, whether or not it is mounted. The branch's writers wait meanwhile."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import NotRunning
from pgfs.model.edits import Loan
from pgfs.store.log import appender

CLOSING_SECONDS = 0.05  # the kernel tells a mount of a close() a moment after the call returns
_HEARTBEAT_SECONDS = 0.5


@contextmanager
def borrowed(
    workspace: WorkspaceHandle, command: str, request: protocol.Borrow, returned: list[protocol.Returned]
) -> Iterator[tuple[Loan, Callable[[], None]]]:
    """Yields the loan and a heartbeat function. A mount takes the loan back when the heartbeats stop.

    After the block, the mount's answer is appended to `returned`.
    """
    with ExitStack() as held:
        if daemon := workspace.daemon():
            try:
                lent = held.enter_context(daemon.borrow(request, returned))
            except NotRunning:  # it has been unmounted since the edit was drafted, so the lease is free
                pass
            else:
                yield lent
                return
        lease, connection = held.enter_context(workspace.holding_lease(f"pgfs {command}")), workspace.connection
        yield connection.call(appender.lend(connection.database, workspace.branch, lease.writer)), lambda: None


@contextmanager
def sending_heartbeats(heartbeat: Callable[[], None], deadline: Callable[[], float]) -> Iterator[None]:
    """Sends heartbeats until `deadline()`, a monotonic time. Work that hangs must not keep writers waiting for ever."""
    done = threading.Event()

    def pulse() -> None:
        while not done.wait(_HEARTBEAT_SECONDS) and time.monotonic() < deadline():
            heartbeat()

    thread = threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
