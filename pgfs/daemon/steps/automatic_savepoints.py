"""Takes the savepoints that the policy asks for: on a schedule, after a quiet spell, and around steps."""

import logging
import math
import time
from collections.abc import Mapping

import trio

from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.steps.database_snapshots import DatabaseSnapshots
from pgfs.errors import PgfsError
from pgfs.history.savepoints import AutomaticReason
from pgfs.model import policy
from pgfs.model.operations import Caller
from pgfs.vfs.queue import Queue

log = logging.getLogger(__name__)


class AutomaticSavepoints:
    def __init__(self, live: LiveBranch, queue: Queue, snapshots: DatabaseSnapshots) -> None:
        self._live, self._queue, self._snapshots = live, queue, snapshots
        self._settings = policy.SavepointPolicy()
        self._sleep = trio.CancelScope()
        self._seen = queue.head
        """The head when the last timed savepoint was due."""

    def obey(self, settings: policy.SavepointPolicy) -> None:
        self._settings = settings
        self._sleep.cancel()

    async def take(
        self,
        why: str,
        risk: policy.Risk,
        caller: Caller,
        version: int | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> str:
        """Returns the savepoint's name. If an existing savepoint has the same tree, no new one is made."""
        return await self._live.automatic_savepoint(AutomaticReason(why, risk, caller.actor, files or {}), version)

    async def run(self) -> None:
        """Takes the timed savepoints. It wakes only when one may be due, so writes cost nothing extra."""
        scheduled = time.monotonic()
        while True:
            every, quiet = self._settings.every or math.inf, self._settings.quiet or math.inf
            now, is_changed = time.monotonic(), self._queue.head != self._seen
            quiet_at = (self._queue.changed_at if is_changed else now) + quiet
            if (due := min(scheduled + every, quiet_at)) > now:
                with trio.move_on_after(min(due - now, every, quiet)) as self._sleep:
                    await trio.sleep_forever()
                continue
            scheduled = now if scheduled + every <= now else scheduled
            if is_changed and not self._queue.lease.is_held:  # the mount that wrote last takes the savepoint
                self._seen = self._queue.head
            elif is_changed:
                await self._snapshots.take({})
                head = self._queue.head
                try:
                    if not await self._live.is_housekeeping(self._seen, head):
                        await self.take("after a quiet spell" if quiet_at <= now else "on schedule", "low", Caller())
                except PgfsError as error:
                    log.warning("took no savepoint: %s", error.cause)
                self._seen = head
