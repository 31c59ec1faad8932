"""What the life of a mount asks of each kind of mount."""

import contextlib
from contextlib import AbstractAsyncContextManager

from pgfs.daemon import health
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.mount.core import MountCore
from pgfs.errors import PgfsError
from pgfs.model.measurements import Measurements


class MountKind:
    """The part of a mount that needs the database. A subclass is built by its `join()`.

    The defaults suit a mount that writes nothing. So this class itself stands in during a takeover, until the new
    daemon has joined.
    """

    def __init__(self, core: MountCore) -> None:
        self._core = core

    @property
    def member(self) -> str | None:
        """Its id among the members of its branch, if it has joined one."""
        return None

    @property
    def tracks_steps(self) -> bool:
        return False

    @property
    def has_sandbox(self) -> bool:
        return False

    @property
    def is_branch_deleted(self) -> bool:
        return False

    def measure(self) -> Measurements:
        return health.measure(self._core.state, self._core.cache)

    async def answer(self, request: protocol.Request, client: Client) -> object:
        """Answers a request that this kind has nothing to do for, and refuses one that needs a writable mount."""
        match request:
            case protocol.Drain() | protocol.CatchUp() | protocol.Forget() | protocol.Reload():
                return None
            case protocol.ListOpenFiles() | protocol.ListUsers() | protocol.FindPrograms():
                return []
        raise PgfsError(f"{self._core.record.path} is read-only.", "run the command in a mount that writes the branch")

    def start(self) -> None:
        """Starts its background tasks."""

    async def catch_up_after_takeover(self) -> None:
        """Moves from the tree that the kernel was shown to the branch's head."""

    def between_changes(self) -> AbstractAsyncContextManager[None]:
        """Waits for the command that is changing the tree, if any, and keeps the next one waiting."""
        return contextlib.nullcontext()

    def unmounting(self) -> AbstractAsyncContextManager[None]:
        """Around an unmount without --force. Raises if that would cut off a process or leave work uncommitted."""
        return contextlib.nullcontext()

    async def end_sandbox(self) -> None:
        """Before a forced stop."""

    async def write_back(self) -> None:
        """Before a forced stop, takes in what programs have stored through shared mappings."""

    async def leave(self) -> None:
        """Undoes `join()`, after the kernel's connection is closed."""
