"""Keeps work on a nearly full disk from outrunning the private server's checkpoints.

max_wal_size only says when a checkpoint starts. The log grows until that ends, and a server without room for it
stops. Deleting, vacuuming and even the first reading of a page write that whole page to the log.
"""

import asyncio
import contextlib

import asyncpg

from pgfs.config import MIB
from pgfs.store.pg.asyncpg_internals import Connection
from pgfs.store.private_server import wal
from pgfs.store.private_server.disk_space import HomeDisk

TIGHT = 192 * MIB
"""Less than the default reserve, so everyday work is not paced."""
_LAG = "select pg_current_wal_insert_lsn() - redo_lsn from pg_control_checkpoint()"
_MOST_LAG = wal.SMALLEST * 3 // 4
_LOOK_SECONDS = 0.02


def disk_of(connection: Connection) -> HomeDisk | None:
    return HomeDisk() if connection.host.private else None


async def pace(connection: Connection, disk: HomeDisk | None) -> None:
    """Call between statements."""
    if disk and disk.free() < TIGHT:
        disk.make_room()
        if await connection.fetchval(_LAG) > _MOST_LAG:
            await connection.execute("checkpoint")


async def vacuum(worker: Connection, watcher: Connection, disk: HomeDisk, statement: str) -> None:
    """One that is too fast is cancelled, and goes on more slowly after a checkpoint. What it has done stays done."""
    is_slowed = False
    while True:
        running = asyncio.ensure_future(worker.execute(statement))
        try:
            while not (await asyncio.wait([running], timeout=_LOOK_SECONDS))[0]:
                if disk.free() < TIGHT and await _is_near_the_end(watcher, disk):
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


async def _is_near_the_end(connection: Connection, disk: HomeDisk) -> bool:
    disk.make_room(may_wait=False)
    space = disk.measure()
    room = (space.wal or 0) + space.free + space.ballast // 2 - 3 * wal.SEGMENT
    return bool(await connection.fetchval(_LAG) > max(room, _MOST_LAG))
