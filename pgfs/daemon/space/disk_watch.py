"""While a mount runs, fits the write-ahead log and the ballast file to the free space, and keeps disk advice fresh."""

import itertools

import trio

from pgfs.daemon.space import disk_advice
from pgfs.store.private_server import checkpoint_pacing
from pgfs.store.private_server.disk_space import AMPLE, HomeDisk

_SECONDS, _SECONDS_WHILE_AMPLE = 0.5, 5
_LOOKS_PER_ADVICE = 10


async def run() -> None:
    disk = HomeDisk()
    for look in itertools.count(1):
        await trio.to_thread.run_sync(_tend, disk, look % _LOOKS_PER_ADVICE == 0)
        await trio.sleep(_SECONDS_WHILE_AMPLE if disk.free() >= AMPLE else _SECONDS)


def _tend(disk: HomeDisk, with_advice: bool) -> None:
    disk.maintain()
    # Working out advice needs room. On a full disk, the ballast is kept for the user's own commands.
    if with_advice and disk.free() >= checkpoint_pacing.TIGHT and disk.level() != "ok":
        disk_advice.refresh(disk)
