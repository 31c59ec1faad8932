"""The times of operations, in microseconds since 1970, and the times of files."""

import functools
import os
import time
from datetime import UTC, datetime, timedelta
from time import CLOCK_BOOTTIME, clock_gettime_ns

from pgfs.util import memory_files

MICROSECONDS, NANOSECONDS = 1_000_000, 1_000_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def now() -> int:
    return time.time_ns() // 1000


def boot() -> str:
    """Identifies this boot. Processes with the same value can compare uptimes. A container may have its own."""
    return f"{_first_word('/proc/sys/kernel/random/boot_id')} {os.uname().nodename}"


def uptime() -> int:
    """Microseconds since boot, to 10 ms. It cannot be set, includes suspend, and no preloaded library can shift it."""
    return round(float(_first_word("/proc/uptime")) * MICROSECONDS)


def _first_word(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read(100).split()[0].decode()


def now_and_uptime() -> tuple[int, int]:
    """Both at one instant. A pause between two readings would look like a jump of the clock."""
    while True:
        before, moment = uptime(), now()
        if uptime() == before:
            return moment, before


def precise_uptime() -> int:
    """Faster and finer than uptime(), but comparable only within one process."""
    return clock_gettime_ns(CLOCK_BOOTTIME) // 1000


def file_time() -> tuple[int, int]:
    """Seconds and nanoseconds, by the clock that the kernel stamps files with.

    That clock lags the precise one by some milliseconds, and `touch` reaches a mount with its reading.
    On any other clock, a file touched after a write could look older than the written one.
    """
    probe = _probe()
    os.utime(probe)
    return divmod(os.fstat(probe).st_mtime_ns, NANOSECONDS)


@functools.cache
def _probe() -> int:
    return memory_files.create(b"clock")


def as_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def as_microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND
