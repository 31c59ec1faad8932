"""A mount of one past version."""

import contextlib
from typing import Self

import trio

from pgfs.daemon.control import protocol
from pgfs.daemon.control.server import Client
from pgfs.daemon.live.purge_invalidation import PurgeInvalidation
from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.mount.kind import MountKind
from pgfs.daemon.mount.read_only_policy import ReadOnlyPolicy
from pgfs.errors import PgfsError, UnavailableError
from pgfs.store.log import seals
from pgfs.store.pins import Pin
from pgfs.vfs import inode_numbers

_PURGE_CHECK_SECONDS = 1


class PastMount(MountKind):
    """It belongs to no branch. A pin keeps gc away from its version, and only a purge changes what it shows."""

    def __init__(self, core: MountCore, pin: Pin) -> None:
        super().__init__(core)
        self._pin, self._forgetting, self._policy = pin, trio.Lock(), ReadOnlyPolicy(core)
        self._purges = PurgeInvalidation(core.record.branch, core.state, core.past.requests, core.bridge, core.database)

    @classmethod
    async def join(cls, core: MountCore, version: int) -> Self:
        await core.despite_outages(core.unlock_content)
        view = await core.despite_outages(lambda: core.bridge.run(core.trees.view(version)))
        pin = Pin(core.database, core.record.branch.workspace_id, version)
        await core.bridge.run(pin.place())
        core.state.numbers.add(inode_numbers.UNSTORED)
        core.state.queue.start(version, 0)
        core.state.loader.switch(view)
        mount = cls(core, pin)
        await core.despite_outages(mount._policy.load)
        return mount

    def start(self) -> None:
        self._core.background.start_soon(self._follow_purges)
        self._core.background.start_soon(self._policy.follow)

    async def answer(self, request: protocol.Request, client: Client) -> object:
        if isinstance(request, protocol.Forget):
            await self._forget()
        elif isinstance(request, protocol.Reload):
            await self._policy.load()
        return await super().answer(request, client)

    async def leave(self) -> None:
        await self._core.bridge.run(self._pin.remove())

    async def _follow_purges(self) -> None:
        """A purge on this machine sends Forget. One on another machine is found by polling."""
        core, followed = self._core, 0
        while True:
            await trio.sleep(_PURGE_CHECK_SECONDS)
            with contextlib.suppress(PgfsError, OSError):
                purges = await core.bridge.run(seals.purges(core.database, core.record.branch.workspace_id))
                if purges != followed:
                    await self._forget()
                    followed = purges

    async def _forget(self) -> None:
        async with self._forgetting:
            try:
                notices = await self._core.state.gate.wait(self._purges.forget)
            except OSError as error:
                raise UnavailableError(f"Gave up, since {error.strerror}.", "unmount, and mount again") from None
            await self._core.invalidation.tell(notices)
