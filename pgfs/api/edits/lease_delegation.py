"""Borrows the right to append to a branch, whether or not it is mounted. Its writers wait meanwhile."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon.control import protocol
from pgfs.model.edits import Loan
from pgfs.store.log import appender

CLOSING_SECONDS = 0.05  # a mount hears of a close a moment after it
_PULSE_SECONDS = 0.5


@contextmanager
def borrowed(
    workspace: WorkspaceHandle, command: str, request: protocol.Borrow, returned: list[protocol.Returned]
) -> Iterator[tuple[Loan, Callable[[], None]]]:
    """Gives the loan, and a way to show that work goes on. At the end a mount's answer is added to `returned`."""
    if daemon := workspace.daemon():
        with daemon.borrow(request, returned) as lent:
            yield lent
    else:
        with workspace.writing(f"pgfs {command}") as tenure:
            connection = workspace.connection
            yield connection.call(appender.lend(connection.database, workspace.branch, tenure.writer)), lambda: None


@contextmanager
def showing_life(show_life: Callable[[], None], deadline: Callable[[], float]) -> Iterator[None]:
    """Only up to the deadline, by the monotonic clock: work that hangs must not keep writers waiting."""
    done = threading.Event()

    def pulse() -> None:
        while not done.wait(_PULSE_SECONDS) and time.monotonic() < deadline():
            show_life()

    thread = threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
