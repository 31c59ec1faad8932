"""Whether this mount may write just now. daemon/lease/lease_loop.py decides that; requests wait for it here."""

import time

import trio

from pgfs.vfs.gate import NotYet, refusal


class Lease:
    def __init__(self, refused_with: int | None) -> None:
        self.is_held = False
        """True only while the tree in memory is the branch's latest."""
        self.refused_with = refused_with
        """The errno that writes get, while waiting for the lease would not help."""
        self.is_shared = False
        """Whether another mount may take the lease."""
        self.waiting = 0
        self.wanted_at = self.granted_at = 0.0
        """The start and the end of the latest wait."""
        self.stirred = trio.Event()
        """Set when something has happened that should not wait for the next look at the branch."""
        self._changed = trio.Event()

    def lack(self) -> Exception:
        return refusal(self.refused_with) if self.refused_with else NotYet(self.wait)

    async def wait(self) -> None:
        """Waits until the lease is held or refused."""
        if not (self.waiting or self.is_held):
            self.wanted_at = time.monotonic()
            self.stirred.set()
        self.waiting += 1
        try:
            while not (self.is_held or self.refused_with):
                await self._changed.wait()
        finally:
            self.waiting -= 1

    def grant(self) -> None:
        self.is_held, self.granted_at = True, time.monotonic()
        self.wanted_at = self.wanted_at if self.waiting else self.granted_at
        self._announce()

    def drop(self) -> None:
        self.is_held = False
        self.stirred.set()

    def refuse(self, number: int) -> None:
        self.is_held, self.refused_with = False, number
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
