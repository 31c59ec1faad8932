"""A daemon's answers to `pgfs metrics` and `pgfs health`."""

import contextlib
import os
import resource
from pathlib import Path

import trio

from pgfs.errors import PgfsError
from pgfs.fuse import operations
from pgfs.model.measurements import Measurements
from pgfs.store import server_info, workspaces
from pgfs.store.content.disk_cache import DiskCache
from pgfs.store.pg.database import Database
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.vfs.queue import Queue
from pgfs.vfs.state import MountState

_PROBES, _PAUSE_SECONDS = 5, 0.05  # several tries, since each idle connection may have been cut
_RESCUE_SECONDS = 0.5


def measure(state: MountState, cache: DiskCache | None) -> Measurements:
    """Without the lease's figures, which a mount of a branch adds."""
    queue = state.queue
    return Measurements(
        queue.backlog(), None, queue.commit_lag, queue.committed_bytes, operations.requests, operations.errors,
        state.gate.cache_counts, cache.counts if cache else None, _resident_bytes(),
    )  # fmt: skip


async def probe(bridge: Bridge, database: Database, seconds: float) -> str | None:
    """Why this mount cannot reach its database, or None if it can."""
    problem = f"The database did not answer within {seconds:g} seconds."
    with trio.move_on_after(seconds):
        for _ in range(_PROBES):
            try:
                await bridge.run(server_info.ping(database))
            except PgfsError as error:
                problem = error.cause
                await trio.sleep(_PAUSE_SECONDS)
            else:
                return None
    return problem


async def forget_deleted_rescue(bridge: Bridge, database: Database, queue: Queue, workspace: int) -> None:
    """Stops reporting a rescue branch that the user has deleted. If the database does not answer, the report stays."""
    if (name := queue.last_rescue) and not queue.progress.rescue_branch:
        with trio.move_on_after(_RESCUE_SECONDS), contextlib.suppress(PgfsError):
            existing = await bridge.run(workspaces.rescue_branches(database, workspace))
            if name not in existing and queue.last_rescue == name:
                queue.last_rescue = None


def _resident_bytes() -> int:
    """Of the daemon and its child processes."""
    pids, pages = [str(os.getpid())], 0
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):
            pids += listing.read_text().split()
    for pid in pids:
        with contextlib.suppress(OSError):
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * resource.getpagesize()
