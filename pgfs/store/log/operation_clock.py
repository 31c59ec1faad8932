"""Gives operations their times, and records in an operation if the clock has jumped since the previous one.

A jump shows as a change in the clock's offset from the uptime. The offsets since this boot are kept in PGFS_HOME/clock,
so a process also knows of jumps from before it started.
"""

import contextlib
from typing import NamedTuple

import msgspec

from pgfs import config
from pgfs.model import clock
from pgfs.model.edits import ClockChange, Detail
from pgfs.model.operations import Operation
from pgfs.util import atomic_files
from pgfs.util.decoding import UNREADABLE

SKEW, SKEW_WHILE_SHARED = 60 * clock.MICROSECONDS, 86400 * clock.MICROSECONDS
"""A clock that is at most this far behind the last operation counts as skewed, not as set back: times keep rising."""
_LEAST_JUMP = clock.MICROSECONDS
_MOST_PERIODS = 200


class ClockReading(msgspec.Struct, frozen=True, gc=False):
    at: int
    change: ClockChange | None = None

    def apply(self, operation: Operation) -> None:
        operation.at = self.at
        if self.change or operation.detail:
            operation.detail = msgspec.structs.replace(Detail.decode(operation.detail), clock=self.change).encoded()


class _Period(NamedTuple):
    """A stretch of the uptime in which the clock was not set."""

    start: int
    offset: int


class _Boot(msgspec.Struct):
    id: str
    periods: list[_Period]


class OperationClock:
    """The clock of one writer. Its times rise, unless a reading records a change of the clock."""

    def __init__(self) -> None:
        self._offset = 0
        """The clock's offset from the precise uptime, when the periods were last read."""
        self._periods: list[_Period] = []
        self._last: int | None = None
        """The last time that stamp() returned. It lies in the last period."""

    def plain_time(self, previous: int) -> int | None:
        """A shortcut for stamp(), if the clock has simply run on since this writer's last operation."""
        now = clock.now()
        if previous == self._last and now > previous and self._is_steady(now):
            self._last = now
            return now
        return None

    def _is_steady(self, now: int) -> bool:
        return -_LEAST_JUMP < now - clock.precise_uptime() - self._offset < _LEAST_JUMP

    def stamp(self, previous: int, skew: int = SKEW) -> ClockReading:
        """The time for the next operation, given the time of the previous one."""
        now, follows_own = clock.now(), previous == self._last
        earlier = self._periods[-1].offset if follows_own else None
        if not (follows_own and self._is_steady(now)):
            self._periods, now = _periods(), clock.now()
            self._offset = now - clock.precise_uptime()
        offset, earlier = self._periods[-1].offset, earlier if follows_own else self._offset_at(previous, now)
        if earlier is not None and abs(offset - earlier) >= _LEAST_JUMP:
            stamp = ClockReading(now, ClockChange(previous, offset - earlier))
        elif 0 <= previous - now <= skew:
            stamp = ClockReading(previous + 1)
        else:
            stamp = ClockReading(now, ClockChange(previous) if earlier is None or now < previous else None)
        self._last = stamp.at
        return stamp

    def _offset_at(self, moment: int, now: int) -> int | None:
        """The offset of the latest period in which the clock may have shown that moment."""
        end = now - self._periods[-1].offset
        for start, offset in reversed(self._periods):
            if start <= moment - offset <= end:
                return offset
            end = start
        return None


def stamp(previous: int) -> ClockReading:
    """As OperationClock.stamp(), for a command that needs only one time."""
    return OperationClock().stamp(previous)


def jumps() -> str:
    """For pgfs.clock_jumps: what the clock showed in each period, oldest first, and how far it has been set since."""
    periods = _periods()
    ends = [*(period.start for period in periods[1:]), clock.now() - periods[-1].offset]
    spans = [
        (p.start + p.offset, end + p.offset, periods[-1].offset - p.offset)
        for p, end in zip(periods, ends, strict=True)
    ]
    return msgspec.json.encode(spans).decode()


def _periods() -> list[_Period]:
    """The periods since this boot. If the file is lost, a jump is still recorded, but without its size."""
    path, boot = config.home() / "clock", _Boot(clock.boot(), [])
    with contextlib.suppress(OSError, *UNREADABLE):
        stored = msgspec.json.decode(path.read_bytes(), type=_Boot)
        boot = stored if stored.id == boot.id else boot
    now, uptime = clock.now_and_uptime()
    offset = now - uptime
    if not boot.periods or abs(offset - boot.periods[-1].offset) >= _LEAST_JUMP:
        boot.periods = [*boot.periods[-_MOST_PERIODS:], _Period(uptime, offset)]
        # Not synced, since a reboot makes the file useless anyway.
        with contextlib.suppress(OSError), atomic_files.replacing(path, sync=False) as file:
            file.write(msgspec.json.encode(boot))
    return boot.periods
