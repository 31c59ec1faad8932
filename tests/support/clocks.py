"""A clock that a test sets, for pgfs's commands, its daemons and its private server at once."""

import atexit
import contextlib
import os
import shlex
import time
from pathlib import Path

from pgfs.store.private_server import binaries

MINUTE, HOUR, DAY, YEAR = 60, 3600, 86400, 365 * 86400
# libfaketime 0.9.10 fails a sleep until a monotonic time, which is how Python sleeps.
_SLEEP = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds) and None\n"


class FakeClock:
    """Programs that get `environment` go by it, and see it jump while they run. Their uptime goes on as it is."""

    def __init__(self, directory):
        directory.mkdir(mode=0o755)
        self._file = directory / "offset"
        self.set(0)
        atexit.register(_remove_leftovers, set(_shared_memory()))
        (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        faked = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # or Python's threads stall for seconds
            "NO_FAKE_STAT": "1",
        }
        # pgfs starts its server with an environment of its own.
        for program in binaries.find(None)[0].iterdir():
            (directory / program.name).symlink_to(program)
        real = (directory / "postgres").resolve()
        (directory / "postgres").unlink()
        words = ["env", *(f"{name}={value}" for name, value in faked.items()), str(real)]
        (directory / "postgres").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (directory / "postgres").chmod(0o755)
        (directory / "sitecustomize.py").write_text(_SLEEP)
        self.environment = faked | {"PGFS_PG_BIN": str(directory), "PYTHONPATH": str(directory)}

    def set(self, offset):
        """To so many seconds after the true time."""
        self.offset = offset
        draft = self._file.with_name("draft")
        draft.write_text(f"{offset:+}\n")
        draft.chmod(0o644)
        os.rename(draft, self._file)

    def ref(self):
        """What it shows now."""
        return f"@{time.time() + self.offset:.6f}"


def _shared_memory():
    return Path("/dev/shm").glob("*faketime_s[eh]m_*")


def _remove_leftovers(older):
    """libfaketime leaves them after an exec or a kill, and the faketime command fails if its pid has one."""
    for path in set(_shared_memory()) - older:
        if not Path("/proc", path.name.rpartition("_")[2]).exists():
            with contextlib.suppress(OSError):
                path.unlink()
