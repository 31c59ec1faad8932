"""Makes fsync fail after queued writes went to a rescue branch, so that no program takes them for committed."""

from collections.abc import Iterable
from pathlib import Path

from pgfs import processes
from pgfs.vfs.recovery_log import RecoveryLog, RecoveryTable

_ANYONE = -1
"""A key among the handles that stands for whichever fsync comes first."""


class FsyncErrors:
    """As with the kernel's write errors, each open file, changed inode and writing process is told once."""

    def __init__(self, recovery: RecoveryLog) -> None:
        self.handles: RecoveryTable[bool] = recovery.table("lost handles", bool)
        self._inodes: RecoveryTable[bool] = recovery.table("lost inodes", bool)
        self._pids: RecoveryTable[bool] = recovery.table("lost pids", bool)

    def note(self, handles: Iterable[int], inodes: Iterable[int], pids: Iterable[int]) -> None:
        for table, keys in ((self.handles, (*handles, _ANYONE)), (self._inodes, inodes), (self._pids, pids)):
            for key in keys:
                table.put(key, True)
        for pid in [pid for pid in self._pids if not Path(f"/proc/{pid}").exists()]:
            self._pids.remove(pid)

    def concern(self, handle: int, inode: int, thread: int) -> bool:
        """Whether this fsync has to fail. `thread` opened the handle."""
        pid = processes.pid_of(thread) if self._pids else None
        owed = [_take(self.handles, handle), _take(self._inodes, inode), _take(self._pids, pid or 0)]
        return self.take_unreported() or any(owed)

    def take_unreported(self) -> bool:
        """True for the first to ask."""
        return _take(self.handles, _ANYONE)


def _take(table: RecoveryTable[bool], key: int) -> bool:
    return key in table and bool(table.remove(key))
