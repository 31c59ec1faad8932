"""Follows the policy in a mount that takes no writes. Only its unreadable paths matter there."""

import contextlib

import trio

from pgfs.daemon.mount.core import MountCore
from pgfs.daemon.steps.refusal_log import RefusalLog
from pgfs.errors import PgfsError
from pgfs.history.journal import policies

_CHECK_SECONDS = 1


class ReadOnlyPolicy:
    def __init__(self, core: MountCore) -> None:
        self._core, self._number = core, 0
        # A replica never takes the entry.
        core.state.guard.on_refusal = RefusalLog(core.record.branch, core.queries, outlasts_outages=False).note

    async def load(self) -> None:
        database, workspace = self._core.database, self._core.record.branch.workspace_id
        found = await self._core.queries.query(lambda: policies.in_force(database, workspace, after=self._number))
        if found.number > self._number:
            self._number = found.number
            self._core.state.guard.obey(found.policy)

    async def follow(self) -> None:
        """A command on this machine sends Reload. A policy that was set on another machine is found by polling."""
        while True:
            await trio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(PgfsError):
                await self.load()
