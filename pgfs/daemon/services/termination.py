"""Ends programs, after giving them time to close their data."""

import signal
from collections.abc import Iterable

import trio

from pgfs import processes
from pgfs.daemon.live import procfs
from pgfs.processes import Birth

GRACE_SECONDS, _KILL_SECONDS = 5, 5


async def end(births: list[Birth]) -> None:
    """Sends SIGTERM, and SIGKILL after a grace period."""
    ask(births, signal.SIGTERM)
    if not await ended(births, GRACE_SECONDS):
        ask(births, signal.SIGKILL)
        await ended(births)


def ask(births: Iterable[Birth], number: int) -> None:
    for birth in births:
        processes.send_signal(birth, number)
        processes.send_signal(birth, signal.SIGCONT)


async def ended(births: list[Birth], seconds: float = _KILL_SECONDS) -> bool:
    with trio.move_on_after(seconds):
        while any(map(procfs.has_threads, births)):
            await trio.sleep(0.003)
        return True
    return False
