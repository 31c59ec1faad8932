"""Tells how old rows are, even if the clock was wrong when they were written or is wrong now.

Each reading compares the server's clock with this machine's uptime. Time that the clock gained or lost against the
uptime is a leap. A leap makes nothing older: earlier rows age only by the time that is seen to pass.
"""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec

from pgfs.model import clock
from pgfs.model.retention import DAY, LONGEST_DELETED
from pgfs.store.pg.database import Database

_LEAST_LEAP = 5
_NIGHT = DAY
"""A machine may have been off overnight. So a leap of up to this size is believed once as much time has passed."""
_LONGEST_ABSENCE = 31 * DAY
"""A longer gap between two boots counts for no time at all, and a shorter one for up to a night."""
_BEHIND_SECONDS = 14 * DAY
"""For this long after the clock was set back, its earlier setting may still be the right one."""
_REMEMBERED, _MOST_BOOTS = 400 * DAY, 16
_FOR_EVER = 1e10
_HOUR, _SLACK = timedelta(hours=1), timedelta(minutes=1)

_NOTE_AHEAD = """
    insert into pgfs_data.misdated_hour select $1, unnest($2::text[])::timestamptz, 'ahead' on conflict do nothing
"""
_HOURS_AFTER = """
    select distinct pgfs_data.hour_of(at) from (
        select at from pgfs_data.log_since($1, $2)
        union all select unnest(array[created_at, needed_at]) from pgfs_data.savepoint where workspace = $1
        union all select ended_at from pgfs_data.step where workspace = $1
        union all select at from pgfs_data.decision where workspace = $1
        union all select deleted_at from pgfs_data.branch where workspace = $1
        union all select deleted_at from pgfs_data.workspace where id = $1
    ) dated where at > $2
"""
_NOTE_RESTORED = f"""
    insert into pgfs_data.misdated_hour as h select $1, hour, 'restored' from ({_HOURS_AFTER}) hours(hour)
    on conflict (workspace, hour) do update
    set noted = null, kind = case when h.kind = 'behind' then h.kind else excluded.kind end
"""


class ClockJump(NamedTuple):
    seconds: float
    noted: float
    """The ledger's `elapsed` just after the jump."""


class Ledger(msgspec.Struct, frozen=True):
    """What gc has measured of the passing of time, in seconds. It is stored in the column `workspace.clock`."""

    read_at: float | None = None
    elapsed: float = 0
    """The time since the first reading. Unlike the clock, it never jumps."""
    boots: list[tuple[str, float]] = []
    """The latest boots that took a reading, each with `elapsed` minus its uptime."""
    leaps: list[ClockJump] = []

    def advanced(self, now: float, boot: str, uptime: float) -> "Ledger":
        gap, origin = now - (now if self.read_at is None else self.read_at), dict(self.boots).get(boot)
        measured = 0 if origin is None else max(origin + uptime - self.elapsed, 0)
        was_off = origin is None and 0 < gap <= _LONGEST_ABSENCE
        elapsed = self.elapsed + (min(gap, _NIGHT) if was_off else measured)
        leaps = [*self.leaps, ClockJump(gap - measured, elapsed)]
        return Ledger(
            now,
            elapsed,
            [*(each for each in self.boots if each[0] != boot), (boot, elapsed - uptime)][-_MOST_BOOTS:],
            [
                leap
                for leap in leaps
                if abs(leap.seconds) >= _LEAST_LEAP
                and elapsed - leap.noted < (_NIGHT if abs(leap.seconds) <= _NIGHT else _REMEMBERED)
            ],
        )

    def gained(self, within: float) -> float:
        """How much the clock gained by leaps in the last `within` seconds."""
        return sum(leap.seconds for leap in self.leaps if self.elapsed - leap.noted < within)


class _Hour(NamedTuple):
    start: datetime
    kind: str
    age: float


class Ages:
    """Decides which times count as recent during one run of gc."""

    def __init__(self, now: datetime, ledger: Ledger, hours: list[_Hour]) -> None:
        self.now, self._ledger, self._hours = now, ledger, hours

    def doubted(self, seconds: float | None) -> float:
        """The time that the clock gained by leaps within that many seconds, which does not count as age."""
        return max(self._ledger.gained(_FOR_EVER if seconds is None else seconds), 0)

    def is_newly_restored(self, seconds: float) -> bool:
        """Whether rows dated earlier than that count as recent, because they were restored from a backup."""
        return any(
            h.kind == "restored" and h.age < seconds < (self.now - h.start - _HOUR).total_seconds() for h in self._hours
        )

    def recent(self, seconds: float | None) -> "RecentTimes":
        """The times of the rows that may be younger than that many seconds. None means any age."""
        seconds = _FOR_EVER if seconds is None else seconds
        start = self.now - timedelta(seconds=min(seconds + self.doubted(seconds), _FOR_EVER))
        hours, future = self._hours, self.now + _SLACK
        return RecentTimes(
            start,
            # A batch notes only the hour of its last operation.
            [(h.start - _HOUR, h.start + 2 * _HOUR) for h in hours if h.kind != "ahead" and h.age < seconds],
            [(max(h.start, future), h.start + _HOUR) for h in hours if h.age >= seconds and h.start + _HOUR > future],
        )


class RecentTimes(NamedTuple):
    after: datetime
    also: list[tuple[datetime, datetime]]
    but_not: list[tuple[datetime, datetime]]

    def includes(self, at: datetime) -> bool:
        if at > self.after and not any(start <= at < end for start, end in self.but_not):
            return True
        return any(start <= at < end for start, end in self.also)

    def sql(self) -> list[str]:
        """The argument of pgfs_data.recent()."""
        spans = (",".join(f'["{start}","{end}")' for start, end in each) for each in (self.but_not, self.also))
        return [f'{{("{self.after}",)}}', *(f"{{{each}}}" for each in spans)]


async def note_time(database: Database, workspace: int) -> None:
    """Takes a reading. The more often that happens, the less time before a shutdown goes unmeasured."""
    await _read_clock(database, workspace, is_stored=True, is_trusted=False)


async def note_restore(database: Database, workspace: int) -> None:
    """Makes restored history age from now on. Otherwise gc would at once erase what was just restored."""
    await database.fetch(_NOTE_RESTORED, workspace, datetime.min.replace(year=2, tzinfo=UTC))


class Trust(NamedTuple):
    is_asked: bool = False
    """A person started this gc, and so vouches for the clock unless it has leapt very far."""
    is_told: bool = False
    """With --trust-clock: the clock is right however far it has leapt, and restored history is as old as its dates."""


async def read(database: Database, workspace: int, trust: Trust, dry_run: bool) -> Ages:
    now, ledger = await _read_clock(database, workspace, not dry_run, trust.is_told)
    ahead = [row[0] for row in await database.fetch(_HOURS_AFTER, workspace, now + _SLACK)]
    if not dry_run:
        await database.fetch(_NOTE_AHEAD, workspace, [str(hour) for hour in ahead])
        await database.fetch(
            """
            with free as (select hour, noted from pgfs_data.misdated_hour
                          where workspace = $1 and (noted is null or noted < $3) for update skip locked),
                 forgotten as (delete from pgfs_data.misdated_hour
                               where workspace = $1 and hour in (select hour from free where noted < $3))
            update pgfs_data.misdated_hour set noted = $2
            where workspace = $1 and hour in (select hour from free where noted is null)
            """,
            workspace, ledger.elapsed, ledger.elapsed - _REMEMBERED,
        )  # fmt: skip
    query = "select hour, kind, coalesce($2 - noted, 0) from pgfs_data.misdated_hour where workspace = $1"
    hours = {start: _Hour(start, "ahead", 0) for start in ahead}
    hours |= {row[0]: _Hour(*row) for row in await database.fetch(query, workspace, ledger.elapsed)}
    if not trust.is_asked:
        return Ages(now, ledger, list(hours.values()))
    far = [leap for leap in ledger.leaps if abs(leap.seconds) > LONGEST_DELETED]
    believed = ("late", "restored") if trust.is_told else ("late",)
    return Ages(now, msgspec.structs.replace(ledger, leaps=far), [h for h in hours.values() if h.kind not in believed])


async def _read_clock(database: Database, workspace: int, is_stored: bool, is_trusted: bool) -> tuple[datetime, Ledger]:
    query = "select clock_timestamp(), clock::text, clock_at from pgfs_data.workspace where id = $1"
    if not (row := await database.row(query, workspace)):
        return await database.value("select clock_timestamp()"), Ledger()
    now, text, known_at = row
    old = msgspec.json.decode(text, type=Ledger)
    if old.read_at is None:
        old = Ledger(known_at.timestamp())
    new = old.advanced(now.timestamp(), clock.boot(), clock.uptime() / clock.MICROSECONDS)
    if is_trusted:
        new = msgspec.structs.replace(new, leaps=[])
    if is_stored:  # of two readings at once, either will do
        await database.fetch(
            "update pgfs_data.workspace set clock = $2, clock_at = $3 where id = $1 and clock = $4",
            workspace, msgspec.json.encode(new).decode(), now - timedelta(seconds=new.gained(_BEHIND_SECONDS)), text,
        )  # fmt: skip
    return now, new
