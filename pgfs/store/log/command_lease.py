"""The lease of a command that changes a branch which is not mounted on its machine."""

import asyncio
import contextlib
import time

from pgfs.errors import PgfsError, UnavailableError
from pgfs.model.branches import Branch
from pgfs.store.log import leases, writers
from pgfs.store.pg.database import Database
from pgfs.store.workspaces import Head

_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.01


class CommandLease:
    """From begin() to end(), the command is the branch's only writer, and sends heartbeats in the background."""

    head: Head

    def __init__(self, database: Database, branch: Branch, purpose: str) -> None:
        self._database, self._branch, self._purpose = database, branch, purpose

    async def begin(self) -> None:
        """Requests the lease, and waits until its holder has committed its queue and released it."""
        self._writer = await writers.join(self._database, self._branch, self._purpose)
        self.writer = self._writer.id
        self._beating = asyncio.create_task(self._keep_beating())
        try:
            self.head = await self._wait_in_line()
        except BaseException:
            with contextlib.suppress(PgfsError):
                await self.end()
            raise

    async def end(self) -> None:
        self._beating.cancel()
        await asyncio.wait([self._beating])
        await writers.leave(self._database, self._writer)

    async def _wait_in_line(self) -> Head:
        membership, deadline = self._writer.membership, time.monotonic() + _TIMEOUT_SECONDS
        while True:
            state = await membership.look()
            if state.is_deleted:
                raise PgfsError(f"{self._branch} was deleted.", "pgfs branches")
            if state.holder == self.writer:
                return Head(state.head, state.head_at)
            if membership.may_claim(state) and await membership.claim(state):
                continue
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"{self._branch} is being written by {state.holder_place or 'others'},"
                    f" which has not released the lease in {_TIMEOUT_SECONDS} seconds.",
                    "try again when its work is done; pgfs status there shows what it waits for",
                )
            await membership.line_up()
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep_beating(self) -> None:
        membership = self._writer.membership
        while True:
            await asyncio.sleep(leases.BEAT_SECONDS / 4)
            if membership.beat_due_in() < leases.BEAT_SECONDS / 4:
                with contextlib.suppress(PgfsError):
                    await membership.beat()
