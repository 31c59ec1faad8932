"""Loads a workspace's quota into its mount, and measures how much of it is used."""

import contextlib
import logging

import trio

from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.errors import PgfsError
from pgfs.store import quotas
from pgfs.vfs.quota import QuotaAllowance
from pgfs.vfs.state import MountState

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5
_RETRY_SECONDS = 1


class QuotaMeter:
    def __init__(self, workspace: int, state: MountState, queries: BackgroundQueries) -> None:
        self._workspace, self._state, self._queries, self._database = workspace, state, queries, queries.database
        self._turn = trio.Lock()

    async def load(self, afresh: bool = True) -> None:
        """Reads the quota. With `afresh`, the usage is measured again even if the quota is unchanged."""
        async with self._turn:
            limit = await self._queries.query(lambda: quotas.limit(self._database, self._workspace))
            if afresh or limit != (self._state.allowance and self._state.allowance.limit):
                self._state.allowance = QuotaAllowance(limit, self._measure) if limit else None

    async def watch(self) -> None:
        """Polls for a quota that another machine has set, but only after the tree has changed."""
        seen = self._state.queue.head
        while True:
            await trio.sleep(_CHECK_SECONDS)
            if not self._state.allowance and seen != (head := self._state.queue.head):
                with contextlib.suppress(PgfsError):
                    await self.load(afresh=False)
                    seen = head

    def _measure(self, allowance: QuotaAllowance) -> trio.Event:
        async def stored() -> int:
            found = await self._queries.until_answered(lambda: quotas.stored_bytes(self._database, self._workspace))
            await self.load(afresh=False)
            return found

        async def work() -> None:
            try:
                await allowance.renew(self._state.queue.drain, stored)
            except PgfsError as error:
                log.warning("could not measure the workspace for its quota: %s", error.cause)
                await trio.sleep(_RETRY_SECONDS)

        return self._queries.start(work)
