"""The times of operations, in microseconds since 1970, and the times of files."""

import functools
import os
import time
from datetime import UTC, datetime, timedelta

NANOSECONDS = 1_000_000_000
_CLOSE_ON_EXEC = 1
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
    import ctypes  # portable builds of Python, such as conda's, lack os.memfd_create

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"clock", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def as_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def as_microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND
