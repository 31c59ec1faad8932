"""Where an upgrade of the private server works, and what becomes of that directory however the upgrade ends.

The upgrade builds `new`, then renames the server's data to `old`, and `new` into its place. So both are here only
between those two renames, and at any other time the server's data is whole where it belongs.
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

_GRACE_SECONDS, _PATIENCE_SECONDS = 3, 60


class UpgradeDirectory:
    def __init__(self, data: Path) -> None:
        self._data = data
        self.path = data.with_name("upgrade")
        self.old, self.new = self.path / "old", self.path / "new"
        self.lock = self.path / "programs.lock"
        """Every program that the upgrade starts inherits it."""

    def swap(self) -> None:
        self._rename(self._data, self.old)
        self._rename(self.new, self._data)

    def swap_back(self) -> None:
        self._rename(self._data, self.new)
        self._rename(self.old, self._data)

    def clear(self) -> None:
        """Call with the server's start lock, which a living upgrade holds."""
        if not self.path.exists():
            return
        self._end_programs()
        if self.old.exists() and self.new.exists():
            self._rename(self.old, self._data)
        local_files.sync_names(self._data.parent)  # the copy that stays must be in place before the other goes
        shutil.rmtree(self.path)

    def _rename(self, source: Path, target: Path) -> None:
        source.rename(target)
        for directory in (target.parent, source.parent):
            local_files.sync_names(directory)

    def _end_programs(self) -> None:
        """pg_upgrade's servers outlive it, in sessions of their own. SIGQUIT lets them free their shared memory."""
        began = time.monotonic()
        while is_locked(self.lock):
            if (waited := time.monotonic() - began) > _PATIENCE_SECONDS:
                raise UnavailableError(
                    "A program of an interrupted upgrade of the private server does not end.", f"fuser -v {self.lock}"
                )
            for pid in _holders(self.lock):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGQUIT if waited < _GRACE_SECONDS else signal.SIGKILL)
            time.sleep(0.05)


def _holders(lock: Path) -> Iterator[int]:
    """Not those who only have it open. No stat: another descriptor may lead into a mount that waits for this server."""
    wanted = os.path.realpath(lock)
    for link in glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == wanted and "FLOCK" in Path(link.replace("/fd/", "/fdinfo/")).read_text():
                yield int(link.split("/")[2])
