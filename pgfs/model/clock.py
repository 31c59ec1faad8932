"""The times of operations, in microseconds since 1970, and the times of files."""

import functools
import os
import time
from datetime import UTC, datetime, timedelta

NANOSECONDS = 1_000_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def next_time(previous: int) -> int:
    """For the next operation. It rises even when the clock is set back."""
    return max(time.time_ns() // 1000, previous + 1)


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
    return os.memfd_create("clock")


def as_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def as_microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND
