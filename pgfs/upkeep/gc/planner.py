"""Decides which trees stay readable, and records the rest as thinned. Nothing is removed before that is committed."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pgfs.model import paths
from pgfs.model.retention import DATABASE_FILES, OBJECT_FILES, Retention
from pgfs.model.versions import View, first_version, segment_of
from pgfs.policy.globs import Globs
from pgfs.store.log.leases import RESCUE_WINDOW
from pgfs.store.log.segments import SEGMENT_END
from pgfs.store.pg.database import Connection, Database, Row
from pgfs.store.soft_delete import SCRATCH
from pgfs.upkeep.gc import merge_bases
from pgfs.upkeep.gc.ages import Ages
from pgfs.upkeep.gc.path_rules import PathRule, Tracked
from pgfs.upkeep.gc.reachability import Reachability
from pgfs.util.ranges import Ranges

_STAYS = "(b.deleted_at is null or b.deleted_at <@ (select pgfs_data.recent({})) and b.name !~ {})"
_IS_RECENT = "o.at >= (select lower(pgfs_data.recent({0}))) and o.at <@ (select pgfs_data.recent({0}))"
"""The first half is redundant, but an index on the time can serve it."""
_PIN_GRACE = 900
"""For this many seconds after the clock leaps, the leap does not expire pins, so their holders can renew them."""
_ROUTINELY_DELETED = Globs([DATABASE_FILES, ".git/", "*-journal", "*-wal", "*-shm", "*.tmp", "*.swp", "*~"])
"""Files that are deleted routinely. Keeping the tree before each deletion would keep nearly every version."""


@dataclass
class GcPlan:
    """Which versions one run of gc keeps, and which it thins."""

    ages: Ages
    bases: dict[int, int | None] = field(default_factory=dict)
    lasts: dict[int, int] = field(default_factory=dict)
    """Each segment's last version."""
    edits: list[tuple[int, int]] = field(default_factory=list)
    kept: Ranges = field(default_factory=Ranges)
    """The versions whose trees stay readable, including those that are not written yet."""
    fresh: Ranges = field(default_factory=Ranges)
    """The versions that this plan thins."""
    thinned: Ranges = field(default_factory=Ranges)
    """The versions that this plan or an earlier one thins."""
    exempt: Ranges = field(default_factory=Ranges)
    """The versions to which no rule for paths applies."""
    unmerged: Ranges = field(default_factory=Ranges)
    """The versions for which a merge may need to know which file came from which."""
    windows: dict[str, Ranges] = field(default_factory=dict)
    savepoints: list[Row] = field(default_factory=list)
    """The savepoints to delete."""
    branches: list[str] = field(default_factory=list)

    def before(self, version: int) -> int:
        """The last tree before an operation, or before its edit."""
        return self._extent(version)[0] - 1

    def edit_end(self, version: int) -> int:
        return self._extent(version)[1]

    def _extent(self, version: int) -> tuple[int, int]:
        """The first and the last version of its edit, if it is in one."""
        first, last = self.edits[bisect_right(self.edits, (version + 1,)) - 1] if self.edits else (0, 0)
        return (first, last) if first <= version <= last else (version, version)

    def rules(self) -> list[PathRule]:
        return [PathRule(glob, Ranges([*self.exempt, *window])) for glob, window in self.windows.items()]

    def readable(self) -> Ranges:
        """The versions that are readable before this plan is recorded."""
        stretches = [(first_version(segment), last + 1) for segment, last in self.lasts.items()]
        return Ranges(part for stretch in stretches for part in self.thinned.gaps(*stretch))

    def horizons(self) -> dict[int, int]:
        """For each segment, the last version whose rows may change."""
        found: dict[int, int] = {}
        for segment, last in self.lasts.items():
            stretch = first_version(segment), last + 1
            ends = [end for _, end in self.thinned.within(*stretch)[-1:]]
            ends += [end for window in self.windows.values() for _, end in window.gaps(*stretch)[-1:]]
            if ends:
                found[segment] = self.edit_end(max(ends) - 1)
        return found


class Planner:
    def __init__(
        self, database: Database, workspace: int, retention: Retention, thins_trees: bool, tracked: Tracked | None
    ) -> None:
        """The planner fills `tracked`, if a rule for paths may apply to anything."""
        self._tracked = tracked
        self._database, self._workspace = database, workspace
        self._retention, self._thins_trees = retention, thins_trees

    async def by_time(self, ages: Ages) -> GcPlan:
        """Chooses versions by their age. This is slow, but needs no lock: whatever is written meanwhile is kept."""
        retention, plan = self._retention, GcPlan(ages)
        async with self._database.connection() as connection:
            await self._read_extents(connection, plan)
            plan.kept = await self._window(connection, plan, retention.moments if self._thins_trees else None)
            for glob, seconds in retention.paths.items():
                plan.windows[glob] = await self._window(connection, plan, seconds)
            if self._thins_trees and (replaced := await self._replaced_databases(connection, plan)) is not None:
                window = await self._window(connection, plan, retention.databases)
                plan.windows[DATABASE_FILES] = Ranges([*window, *replaced])
                plan.kept = Ranges([*plan.kept, *replaced])
            readable = plan.readable()
            if self._tracked and any(window.gaps(*span) for window in plan.windows.values() for span in readable):
                await self._tracked.add_stored(self._database, self._workspace, Reachability(plan.bases, readable))
            if self._thins_trees:
                landmarks = await self._last_of_periods(connection, plan)
                for version in landmarks + await self._around_deletions(connection, plan):
                    plan.kept.add(version, version + 1)
        return plan

    async def complete(
        self, connection: Connection, plan: GcPlan, pinned: Iterable[int], spares_automatic: bool
    ) -> None:
        """Adds what must be kept whatever its age. Except in a dry run, the caller must hold upkeep_locks.VERSIONS."""
        known = dict(plan.lasts)
        await self._read_extents(connection, plan)
        branches = await connection.fetch(
            f"select b.id, b.name, b.head, s.base, {_STAYS.format('$2', '$3')} as stays,"
            " b.deleted_at is null as lives, (select branch from pgfs_data.segment"
            "  where workspace = $1 and number = pgfs_data.segment_of(s.base)) as parent"
            " from pgfs_data.branch b join pgfs_data.segment s on s.workspace = $1 and s.number = b.id"
            " where b.workspace = $1 order by b.id",
            self._workspace, _recent(plan, self._retention.deleted if self._thins_trees else None), SCRATCH,
        )  # fmt: skip
        staying = [branch for branch in branches if branch["stays"]]
        growing = {segment_of(branch["head"]) for branch in staying}
        for segment, last in plan.lasts.items():
            start = known.get(segment, first_version(segment) - 1) + 1
            plan.exempt.add(start, first_version(segment + 1) - 1 if segment in growing else last + 1)
        saved = await self._savepoints(connection, plan, [branch["id"] for branch in staying])
        pins = await connection.fetch(
            "select version from pgfs_data.pin where workspace = $1 and version is not null and expires_at > $2",
            self._workspace, _pins_end(plan),
        )  # fmt: skip
        named = [row for row in saved if not row["automatic"]]
        exempt = [*pinned, *(row["head"] for row in staying), *(row["version"] for row in pins)]
        exempt += [row["version"] for row in (saved if spares_automatic else named)]
        plan.exempt = Ranges([*plan.exempt, *((version, version + 1) for version in exempt)])
        plan.kept = Ranges([*plan.kept, *plan.exempt, *((row["version"], row["version"] + 1) for row in saved)])
        bases, plan.unmerged = await merge_bases.needs(
            self._database, self._workspace, staying, plan.kept, plan.bases, plan.edits
        )
        for version in bases:
            plan.exempt.add(version, version + 1)
            plan.kept.add(version, version + 1)
        for versions in (plan.kept, plan.exempt):
            _add_same_trees(plan, versions)
        for segment, last in plan.lasts.items():
            for gap in plan.kept.gaps(first_version(segment), last + 1):
                for fresh in plan.thinned.gaps(*gap):
                    plan.fresh.add(*fresh)
        plan.thinned = Ranges([*plan.thinned, *plan.fresh])
        plan.kept = Ranges(part for span in plan.kept for part in plan.thinned.gaps(*span))
        plan.branches = [
            b["name"].rpartition("@deleted-")[0]
            for b in branches
            if not (b["lives"] or re.match(SCRATCH, b["name"])) and b["head"] in plan.fresh
        ]

    async def record(self, connection: Connection, plan: GcPlan) -> None:
        workspace, fresh = self._workspace, as_view(plan.fresh)
        await connection.executemany(
            "delete from pgfs_data.savepoint where workspace = $1 and branch = $2 and name = $3",
            [(workspace, row["branch"], row["name"]) for row in plan.savepoints],
        )
        await add_thinned(connection, workspace, False, plan.fresh)
        await connection.execute(
            "delete from pgfs_data.checkpoint where workspace = $1 and pgfs_data.is_thinned($1, version)", workspace
        )
        await connection.execute(
            """
            update pgfs_data.step s set thinned = true
            where workspace = $1 and not thinned and exists (
                select from pgfs_data.log_of_step($1, s.id) where version <@ $2::int8multirange)
            """,
            workspace, fresh,
        )  # fmt: skip
        await connection.execute(
            "delete from pgfs_data.pin where workspace = $1 and expires_at <= $2", workspace, _pins_end(plan)
        )
        await connection.execute(  # those that a wrong clock has dated far ahead
            "update pgfs_data.pin set expires_at = now() + case when version is null then '1 h' else $2::interval end"
            " where workspace = $1 and expires_at > now() + $2 + interval '1 day'",
            workspace, RESCUE_WINDOW,
        )  # fmt: skip

    async def _read_extents(self, connection: Connection, plan: GcPlan) -> None:
        for number, base, last in await connection.fetch(
            f"select number, base, {SEGMENT_END} from pgfs_data.segment s where workspace = $1", self._workspace
        ):
            plan.bases[number], plan.lasts[number] = base, last
        query = "select version, version + span from pgfs_data.log_edits($1)"
        plan.edits = sorted((row[0], row[1]) for row in await connection.fetch(query, self._workspace))
        query = "select first, last + 1 from pgfs_data.thinned where workspace = $1 and not partly order by first"
        plan.thinned = Ranges((row[0], row[1]) for row in await connection.fetch(query, self._workspace))

    async def _window(self, connection: Connection, plan: GcPlan, seconds: float | None) -> Ranges:
        """Each version that was a branch's head at some time in the last `seconds`."""
        found = Ranges()
        for number, replaced, first in await connection.fetch(
            f"""
            select s.number, s.replaced, min(o.version)
            from pgfs_data.log_all($1) o
            join pgfs_data.segment s on s.workspace = $1 and s.number = pgfs_data.segment_of(o.version)
            join pgfs_data.branch b on b.workspace = $1 and b.id = s.branch
            where {_IS_RECENT.format("$2")}
              and (b.deleted_at is null or b.deleted_at <@ (select pgfs_data.recent($2)))  -- its work is older still
            group by 1, 2
            """,
            self._workspace, _recent(plan, seconds),
        ):  # fmt: skip
            found.add(max(first - 1, first_version(number)), first_version(number + 1) - 1)
            if first == first_version(number) and replaced:
                found.add(replaced, replaced + 1)
        return found

    async def _replaced_databases(self, connection: Connection, plan: GcPlan) -> Ranges | None:
        """The trees that undo a recent rollback, or an edit of a database. None if there was never a database."""
        recent = _recent(plan, self._retention.deleted)
        edits = await connection.fetch(
            "select version - 1, at <@ (select pgfs_data.recent($2)) from pgfs_data.log_edits($1)"
            " where detail -> 'databases' is not null",
            self._workspace, recent,
        )  # fmt: skip
        if not edits:
            return None
        query = "select replaced, true from pgfs_data.rollback where ws = $1 and at <@ (select pgfs_data.recent($2))"
        rows = edits + await connection.fetch(query, self._workspace, recent)
        return Ranges((version, version + 1) for version, is_recent in rows if is_recent)

    async def _last_of_periods(self, connection: Connection, plan: GcPlan) -> list[int]:
        """The last version of each hour and day, and the one that was the head when the oldest day began."""
        retention = self._retention
        older = Ranges(
            (start, end + (end in plan.kept))
            for segment, last in plan.lasts.items()
            for gap in plan.kept.gaps(first_version(segment), last + 1)
            for start, end in plan.thinned.gaps(*gap)
        )
        rows = await connection.fetch(
            f"""
            with staying as (select id from pgfs_data.branch b where workspace = $1 and {_STAYS.format("$5", "$6")})
            select max(o.version) from pgfs_data.log_in($1, $2) o
            join pgfs_data.segment s on s.workspace = $1 and s.number = pgfs_data.segment_of(o.version)
            where (o.at <@ (select pgfs_data.recent($3) + pgfs_data.recent($4))
                   or s.branch in (select id from staying))
              and o.version <@ (select range_agg(pgfs_data.timeline($1, id)) from staying)
            group by s.branch, case when o.at <@ (select pgfs_data.recent($3)) then pgfs_data.hour_of(o.at) end,
                     case when o.at <@ (select pgfs_data.recent($4) - pgfs_data.recent($3))
                          then date_bin('1 day', o.at, '2000-01-01Z') end
            """,
            self._workspace, as_view(older), _recent(plan, retention.hourly), _recent(plan, retention.daily),
            _recent(plan, retention.deleted), SCRATCH,
        )  # fmt: skip
        return [plan.edit_end(row[0]) for row in rows]

    async def _around_deletions(self, connection: Connection, plan: GcPlan) -> list[int]:
        """What `log --deleted` and `restore` need for each file that was removed, replaced or rolled back."""
        retention, since = self._retention, plan.ages.recent(self._retention.deleted)
        rules = [
            (Globs([glob]), since if glob == OBJECT_FILES else plan.ages.recent(seconds))
            for glob, seconds in reversed(retention.paths.items())
        ]
        found = []
        for version, at, path, old_path in await connection.fetch(
            "select version, at, path, old_path from pgfs_data.log_all($1) o"
            f" where {_IS_RECENT.format('$2')} and not at <@ (select pgfs_data.recent($3))"
            " and (change = 'deleted' or kind = 'rename' and replaced is not null)",
            self._workspace, since.sql(), _recent(plan, retention.moments),
        ):  # fmt: skip
            is_routine = _ROUTINELY_DELETED.matches(path) or (old_path and paths.looks_temporary(old_path, path))
            is_expired = not next((recent for globs, recent in rules if globs.matches(path)), since).includes(at)
            if not is_routine and (not is_expired or (self._tracked and paths.in_tree(path) in self._tracked)):
                found += [plan.before(version), *[plan.edit_end(version)] * bool(old_path)]
        query = "select replaced, base from pgfs_data.rollback where ws = $1 and at <@ (select pgfs_data.recent($2))"
        return found + [
            version for row in await connection.fetch(query, self._workspace, since.sql()) for version in row
        ]

    async def _savepoints(self, connection: Connection, plan: GcPlan, branches: list[int]) -> list[Row]:
        """Returns the savepoints that stay, and adds the others to the plan."""
        retention = self._retention
        rows = await connection.fetch(
            """
            select s.branch, s.name, s.version, s.automatic, s.expires_at, s.risk, s.created_at, s.needed_at,
                   s.branch = any($2)
                   or s.version <@ (select range_agg(pgfs_data.timeline($1, id)) from unnest($2) id) as shown
            from pgfs_data.savepoint s where workspace = $1 order by created_at
            """,
            self._workspace, branches,
        )  # fmt: skip
        brief, medium, high = map(plan.ages.recent, (retention.low, retention.medium, retention.high))
        lives = {"medium": medium, "high": high, "critical": high}
        staying: list[Row] = []
        for row in rows:
            times = filter(None, (row["created_at"], row["needed_at"]))
            is_old = row["automatic"] and not any(map(lives.get(row["risk"], brief).includes, times))
            life = row["expires_at"] and (row["expires_at"] - row["created_at"]).total_seconds()
            is_expired = life is not None and not plan.ages.recent(life).includes(row["created_at"])
            (plan.savepoints if self._thins_trees and (is_old or is_expired or not row["shown"]) else staying).append(
                row
            )
        return staying


async def add_thinned(connection: Connection, workspace: int, partly: bool, versions: Ranges) -> None:
    """Records versions as thinned, and merges their ranges with adjacent ones."""
    if versions:
        await connection.execute(
            """
            with touched as (
                delete from pgfs_data.thinned t where workspace = $1 and partly = $2
                   and int8range(first - 1, last + 1, '[]') && $3::int8multirange returning *
            ), joined as (
                select lower(r) as first, upper(r) - 1 as last
                from unnest($3 + (select coalesce(range_agg(int8range(first, last, '[]')), '{}') from touched)) r
            )
            insert into pgfs_data.thinned
            select $1, $2, j.first, j.last,
                   coalesce(t.began_at, (select at from pgfs_data.log_at($1, j.first)))
            from joined j left join touched t on t.first = j.first
            """,
            workspace, partly, as_view(versions),
        )  # fmt: skip


def as_view(versions: Ranges) -> View:
    return tuple((start, end - 1) for start, end in versions)


def _add_same_trees(plan: GcPlan, versions: Ranges) -> None:
    """A segment starts with its base's tree, so keeping one keeps both at no cost."""
    for segment in [*sorted(plan.bases, reverse=True), *sorted(plan.bases)]:
        base, start = plan.bases[segment], first_version(segment)
        if base and (base in versions or start in versions):
            versions.add(base, base + 1)
            versions.add(start, start + 1)


def _recent(plan: GcPlan, seconds: float | None) -> list[str]:
    """For pgfs_data.recent(). None is for ever."""
    return plan.ages.recent(seconds).sql()


def _pins_end(plan: GcPlan) -> datetime:
    return plan.ages.now - timedelta(seconds=plan.ages.doubted(_PIN_GRACE))
