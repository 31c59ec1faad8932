"""While a mount runs, keeps the write-ahead log and the ballast fitted to the disk, and advice ready for a warning."""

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
    # On a disk that another program has filled, the ballast is kept for the user's own commands.
    if with_advice and disk.free() >= checkpoint_pacing.TIGHT and disk.level() != "ok":
        disk_advice.refresh(disk)
