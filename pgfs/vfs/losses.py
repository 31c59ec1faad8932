"""After a queue has gone to a rescue branch, fails the fsync of whoever could take it for committed."""

from collections.abc import Iterable
from pathlib import Path

from pgfs.agents import processes


class Losses:
    """As with the kernel's write errors, each open file, changed inode and writing process is told once."""

    def __init__(self) -> None:
        self._handles: set[int] = set()
        self._inodes: set[int] = set()
        self._pids: set[int] = set()
        self._is_unreported = False

    def note(self, handles: Iterable[int], inodes: Iterable[int], pids: Iterable[int]) -> None:
        self._handles.update(handles)
        self._inodes.update(inodes)
        self._pids = {pid for pid in (*self._pids, *pids) if Path(f"/proc/{pid}").exists()}
        self._is_unreported = True

    def concern(self, handle: int, inode: int, thread: int) -> bool:
        """Whether this fsync has to fail. `thread` opened the handle."""
        pid = processes.pid_of(thread) if self._pids else None
        is_owed = handle in self._handles or inode in self._inodes or pid in self._pids
        self._handles.discard(handle)
        self._inodes.discard(inode)
        self._pids.discard(pid or 0)
        return self.take_unreported() or is_owed

    def take_unreported(self) -> bool:
        """True for the first to ask."""
        is_unreported, self._is_unreported = self._is_unreported, False
        return is_unreported
