"""Reports on the disk that holds PGFS_HOME: how much pgfs uses, and a warning when it is nearly full.

It needs no database, which may have stopped on a full disk. Every command imports this module, so keep it light.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from typing import get_args

from pgfs import config
from pgfs.daemon import mount_table
from pgfs.model import paths
from pgfs.model.disk_usage import Advice, DiskWarning, HomeUsage, Part
from pgfs.model.sandboxes import CONFINED
from pgfs.store.private_server.disk_space import BALLAST, HomeDisk
from pgfs.util.sizes import spell

_FRESH_SECONDS, _FRESH_SECONDS_IF_STALE_IS_ACCEPTED = 10, 60
_PLACES: dict[str, Part] = {
    "server/cluster/data/pg_wal": "wal", "server/cluster": "database", BALLAST: "ballast", "spool": "spool",
    "cache": "cache",
}  # fmt: skip


def warning(seconds: float = 0, reserve_mib: int | None = None, accepts_stale: bool = False) -> DiskWarning | None:
    """None while the disk has room.

    Another process works out how to free space, and this waits up to `seconds` for that advice. `accepts_stale` settles
    for older advice instead of waiting. With infinite `seconds`, the advice is always new.
    """
    disk, reserve = HomeDisk(), reserve_mib or config.Limits.from_environment().reserve_mib
    if (level := disk.level(reserve)) == "ok" or not disk.home.is_dir():
        return None
    advice = None if CONFINED in os.environ else _advice(disk, seconds, accepts_stale)  # advice names other workspaces
    space, database = disk.measure(), disk.database_bytes()
    usable, own = max(space.usable(reserve), 0), database + (space.wal or 0) + space.ballast
    state = f"is {'full' if level == 'full' else 'filling up'}: it has room for {spell(usable)} of new data"
    cause = f"The disk of {paths.from_disk(disk.home)} {state}. pgfs takes {spell(own)} of it"
    cause += f", and other files {spell(max(space.used - own, 0))}."
    if advice and advice.largest:
        cause += f" {advice.largest}"
    if advice and advice.command:
        hint = f"to free about {spell(advice.frees)}, {advice.loss}: {advice.command}"
        return DiskWarning(level, usable, cause, hint, advice.command, advice.frees)
    if advice or space.wal is None:
        return DiskWarning(level, usable, cause, advice.hint if advice else "delete other files on that disk")
    return DiskWarning(level, usable, cause, "pgfs du --by workspace names the command that frees most")


def home_usage() -> HomeUsage | None:
    """None if there is no PGFS_HOME yet."""
    disk, parts = HomeDisk(), dict.fromkeys(get_args(Part), 0)
    if not disk.home.is_dir():
        return None
    places = {str(disk.home / name): part for name, part in _PLACES.items()}
    mounts = {str(mounted.path) for mounted in mount_table.table() if mounted.key}
    for part, size in _files(str(disk.home), "other", places, mounts):
        parts[part] += size
    space = disk.measure()
    usable = max(space.usable(config.Limits.from_environment().reserve_mib), 0)
    return HomeUsage(paths.from_disk(disk.home), parts, sum(parts.values()), space.free, usable)


def _files(path: str, part: Part, places: dict[str, Part], mounts: set[str]) -> Iterator[tuple[Part, int]]:
    part = "logs" if path.endswith((".log", "daemon.old", "server.old")) else places.get(path, part)
    with contextlib.suppress(OSError):  # the file was deleted meanwhile
        yield part, os.lstat(path).st_blocks * 512
        for entry in [] if os.path.islink(path) else list(os.scandir(path)):
            if entry.path not in mounts:
                yield from _files(entry.path, part, places, mounts)


def _advice(disk: HomeDisk, seconds: float, accepts_stale: bool) -> Advice | None:
    from pgfs.daemon.space import disk_advice

    deadline = time.monotonic() + seconds
    if seconds == math.inf:
        disk_advice.wait(disk, deadline)  # advice that is being worked out may miss the latest change
    max_age = 0 if seconds == math.inf else _FRESH_SECONDS_IF_STALE_IS_ACCEPTED if accepts_stale else _FRESH_SECONDS
    is_started = disk_advice.refresh(disk, max_age)
    if not accepts_stale or (is_started and not disk_advice.latest(disk)):
        disk_advice.wait(disk, deadline)
    return disk_advice.latest(disk)
