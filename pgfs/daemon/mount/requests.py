"""Answers the control requests that every mount serves, and passes the others to its kind."""

import os
from collections.abc import Awaitable, Callable

import trio

from pgfs.daemon import health
from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.mount.kind import MountKind
from pgfs.daemon.space import gc_roots
from pgfs.daemon.takeover.upgrade import Upgrades
from pgfs.errors import UnavailableError, UsageError
from pgfs.model.mounts import Backlog
from pgfs.model.sandboxes import INSIDE

_BRIEF_SECONDS, _POLL_SECONDS = 2, 0.01


class MountRequests:
    def __init__(
        self,
        core: MountCore,
        kind: Callable[[], MountKind],
        upgrades: Upgrades,
        unmount: Callable[[bool], Awaitable[Backlog]],
    ) -> None:
        """`kind` is a function, since a daemon that takes over accepts requests before its kind is built."""
        self._core, self._kind, self._upgrades, self._unmount = core, kind, upgrades, unmount
        self._repeatable: set[trio.CancelScope] = set()
        self._has_ended = False

    async def answer(self, request: protocol.Request, client: Client) -> object:
        if isinstance(request, protocol.Unmount | protocol.Upgrade) or not isinstance(request, protocol.Repeatable):
            return await self._answer(request, client)
        if not self._has_ended:
            self._repeatable.add(scope := trio.CancelScope())
            try:
                with scope:
                    return await self._answer(request, client)
            finally:
                self._repeatable.remove(scope)
        raise ConnectionError

    def hang_up(self) -> None:
        """Call when the mount has ended, and its gate stays closed. Clients then ask again, and find no daemon."""
        self._has_ended = True
        for scope in self._repeatable:
            scope.cancel()

    async def _answer(self, request: protocol.Request, client: Client) -> object:
        core = self._core
        await await_takeover(core, request)
        if isinstance(request, protocol.Measure | protocol.Drain | protocol.Unmount):
            workspace = core.record.branch.workspace_id
            await health.forget_deleted_rescue(core.bridge, core.database, core.state.queue, workspace)
        match request:
            case protocol.Describe():
                return self._describe()
            case protocol.Measure():
                return self._kind().measure()
            case protocol.Probe():
                return await health.probe(core.bridge, core.database, request.seconds)
            case protocol.ListHoldings():
                return gc_roots.of(core.state, core.past.requests)
            case protocol.Upgrade():
                await self._upgrades.switch_to(os.fsdecode(request.python))
                return None
            case protocol.Unmount():
                return await self._unmount(request.force)
            case protocol.Relay():
                raise UsageError(
                    "This command was sent as if from a sandbox, but it is not running in one.", f"unset {INSIDE}"
                )
        return await self._kind().answer(request, client)

    def _describe(self) -> protocol.Description:
        server, kind = self._core.server, self._kind()
        dsn, backlog = None if server.private else server.dsn().reveal(), self._core.state.queue.backlog()
        return protocol.Description(
            os.getpid(), dsn, backlog, kind.tracks_steps, kind.has_sandbox, kind.member, protocol.VERSION
        )


async def await_takeover(core: MountCore, request: protocol.Request) -> None:
    """Holds a request back until the mount is up, for as long as its sender can wait."""
    queue, is_up = core.state.queue, core.is_up
    if is_up.is_set():
        return
    match request:
        case protocol.Attend():  # its command would be killed if it gave up
            await is_up.wait()
        case protocol.Describe() | protocol.Measure() | protocol.Probe() | protocol.Unmount(force=True):
            # These must work without the database, so they go ahead as soon as an outage is known.
            with trio.move_on_after(_BRIEF_SECONDS):
                while not (is_up.is_set() or queue.problem):
                    await trio.sleep(_POLL_SECONDS)
            return
        case protocol.Hook() | protocol.Drain(seconds=float() | int()):
            with trio.move_on_after(_BRIEF_SECONDS):
                await is_up.wait()
        case _:
            with trio.move_on_after(core.limits.stall_seconds):
                await is_up.wait()
    if not is_up.is_set():
        raise UnavailableError(queue.problem or "The mount is still being taken over.", queue.hint or "pgfs status")
