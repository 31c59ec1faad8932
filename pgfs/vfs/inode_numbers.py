"""Inode numbers, reserved ahead so that creating a file does not wait for the database."""

import errno
from collections.abc import Awaitable, Callable

import trio

from pgfs.vfs.gate import NotYet, refusal

BLOCK = 1 << 16
FIRST_PAST = 1 << 40
"""Numbers of inodes and handles from here on belong to .pgfs."""
UNSTORED = range(FIRST_PAST - (1 << 32), FIRST_PAST)
"""For a mount that stores nothing, and so reserves nothing."""
STAND_INS = range(UNSTORED.start - (1 << 32), UNSTORED.start)
"""For the files and directories that only the notifier is shown."""


class InodeNumbers:
    def __init__(self, reserve: Callable[[], Awaitable[range]]) -> None:
        self._reserve = reserve
        self._ranges: list[range] = []
        self._low = trio.Event()
        self._refilled = trio.Event()

    def add(self, numbers: range) -> None:
        self._ranges.append(numbers)

    def take(self) -> int:
        if not self._ranges:
            raise NotYet(self._refilled.wait)
        current = self._ranges[0]
        if current[0] >= FIRST_PAST:
            raise refusal(errno.ENOSPC)
        self._ranges[:1] = [current[1:]] if len(current) > 1 else []
        if sum(map(len, self._ranges)) < BLOCK // 2:
            self._low.set()
        return current[0]

    async def refill(self) -> None:
        while True:
            await self._low.wait()
            self._ranges.append(await self._reserve())
            self._refilled.set()
            self._low, self._refilled = trio.Event(), trio.Event()


def refuse_past(inode: int) -> None:
    if inode >= FIRST_PAST:
        raise refusal(errno.EROFS)
