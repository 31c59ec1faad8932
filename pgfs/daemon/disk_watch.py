"""Keeps the write-ahead log and the ballast fitted to the disk while a mount runs."""

import trio

from pgfs.store.disk_space import AMPLE, HomeDisk

_SECONDS, _SECONDS_WHILE_AMPLE = 0.5, 5


async def run() -> None:
    disk = HomeDisk()
    while True:
        await trio.to_thread.run_sync(disk.maintain)
        await trio.sleep(_SECONDS_WHILE_AMPLE if disk.free() >= AMPLE else _SECONDS)
