"""Slows work down on a nearly full disk, so that the write-ahead log (WAL) does not outgrow the free space.

max_wal_size only says when a checkpoint starts. The WAL grows until the checkpoint ends, and the server stops if it
runs out of space. Deleting and vacuuming write whole pages to the WAL, and even the first read of a page can do so.
"""

import asyncio
import contextlib

import asyncpg

from pgfs.config import MIB
from pgfs.store.pg.asyncpg_internals import Connection
from pgfs.store.private_server import wal
from pgfs.store.private_server.disk_space import HomeDisk

TIGHT = 192 * MIB
"""Pacing starts below this much free space. That is less than the default reserve, so everyday work is not paced."""
_LAG = "select pg_current_wal_insert_lsn() - redo_lsn from pg_control_checkpoint()"
_MOST_LAG = wal.SMALLEST * 3 // 4
_POLL_SECONDS = 0.02


def disk_of(connection: Connection) -> HomeDisk | None:
    """The disk of the connection's server, or None if that is not the private server."""
    return HomeDisk() if connection.host.private else None


async def pace(connection: Connection, disk: HomeDisk | None) -> None:
    """Call between statements. If space is tight and the WAL is far past the last checkpoint, it runs a new one."""
    if disk and disk.free() < TIGHT:
        disk.make_room()
        if await connection.fetchval(_LAG) > _MOST_LAG:
            await connection.execute("checkpoint")


async def vacuum(worker: Connection, watcher: Connection, disk: HomeDisk, statement: str) -> None:
    """Runs a VACUUM on `worker`, while `watcher` watches the WAL.

    If the WAL gets too large, it cancels the VACUUM, waits for a checkpoint, and starts it again more slowly. The work
    that a cancelled VACUUM has done is kept.
    """
    is_slowed = False
    while True:
        running = asyncio.ensure_future(worker.execute(statement))
        try:
            while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
                if disk.free() < TIGHT and await _is_wal_near_limit(watcher, disk):
                    await watcher.execute("select pg_cancel_backend($1)", worker.get_server_pid())
                    break
            with contextlib.suppress(asyncpg.QueryCanceledError):
                await running
                break
        finally:
            running.cancel()
        await watcher.execute("checkpoint")
        await worker.execute("set vacuum_cost_delay = '0.5ms'")
        is_slowed = True
    if is_slowed:
        await worker.execute("reset vacuum_cost_delay")


async def _is_wal_near_limit(connection: Connection, disk: HomeDisk) -> bool:
    disk.make_room(may_wait=False)
    space = disk.measure()
    room = (space.wal or 0) + space.free + space.ballast // 2 - 3 * wal.SEGMENT
    return bool(await connection.fetchval(_LAG) > max(room, _MOST_LAG))
