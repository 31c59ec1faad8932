"""The working directory of a server upgrade, and the recovery from an upgrade that was interrupted.

The upgrade builds `new`, renames the server's data to `old`, and then renames `new` into the data's place. So `old` and
`new` both exist only between those two renames, and recovery then moves `old` back. At any other time the server's data
is complete and in its place, and this directory can be deleted.
"""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Iterator
from glob import glob
from pathlib import Path

from pgfs.errors import UnavailableError
from pgfs.store import local_files
from pgfs.store.locks import is_locked

_GRACE_SECONDS, _TIMEOUT_SECONDS = 3, 60


class UpgradeDirectory:
    def __init__(self, data: Path) -> None:
        self._data = data
        self.path = data.with_name("upgrade")
        self.old, self.new = self.path / "old", self.path / "new"
        self.lock = self.path / "programs.lock"
        """Every program that the upgrade starts inherits a lock on this file, by which clear() finds them."""

    def swap(self) -> None:
        self._rename(self._data, self.old)
        self._rename(self.new, self._data)

    def swap_back(self) -> None:
        self._rename(self._data, self.new)
        self._rename(self.old, self._data)

    def clear(self) -> None:
        """Ends the upgrade's programs, moves the data back if need be, and removes the directory.

        Call it with the server's start.lock. A running upgrade holds that lock, so no other process can disturb it.
        """
        if not self.path.exists():
            return
        self._end_programs()
        if self.old.exists() and self.new.exists():
            self._rename(self.old, self._data)
        # The rename of the copy that stays must be on disk before the other copy is deleted.
        local_files.sync_names(self._data.parent)
        shutil.rmtree(self.path)

    def _rename(self, source: Path, target: Path) -> None:
        source.rename(target)
        for directory in (target.parent, source.parent):
            local_files.sync_names(directory)

    def _end_programs(self) -> None:
        """Kills the holders of the lock, such as pg_upgrade's servers, which outlive it in sessions of their own.

        SIGQUIT comes first, because it lets a server free its shared memory.
        """
        began = time.monotonic()
        while is_locked(self.lock):
            if (waited := time.monotonic() - began) > _TIMEOUT_SECONDS:
                raise UnavailableError(
                    "A process from an interrupted upgrade of the private server cannot be stopped.",
                    f"fuser -v {self.lock}",
                )
            for pid in _holders(self.lock):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGQUIT if waited < _GRACE_SECONDS else signal.SIGKILL)
            time.sleep(0.05)


def _holders(lock: Path) -> Iterator[int]:
    """The processes that hold the lock, and not those that merely have the file open.

    It compares paths without calling stat, since a descriptor may lead into a mount that is waiting for this server.
    """
    wanted = os.path.realpath(lock)
    for link in glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == wanted and "FLOCK" in Path(link.replace("/fd/", "/fdinfo/")).read_text():
                yield int(link.split("/")[2])
