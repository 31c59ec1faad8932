"""One run of gc. Each transaction leaves every kept tree as it was, so the run can stop at any point."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.progress import Show, unseen
from pgfs.model.retention import DAY, Collection, InUse, Retention
from pgfs.model.versions import segment_of
from pgfs.store import unused_chunks, upkeep_locks
from pgfs.store.log import leases, scans, sealing, seals
from pgfs.store.log.row_rewriter import RowRewriter
from pgfs.store.pg.database import Connection, Database, Row
from pgfs.upkeep.gc import ages, planner
from pgfs.upkeep.gc.inode_history import FileThinner, InodeHistory, Thinning
from pgfs.upkeep.gc.path_rules import PathRules, Tracked
from pgfs.upkeep.gc.planner import Planner, as_view
from pgfs.upkeep.gc.reachability import Reachability
from pgfs.upkeep.objects.inventory import Note, as_text
from pgfs.upkeep.objects.object_gc import ObjectCollector
from pgfs.util.ranges import Ranges

ROWS_PER_STEP = 5000


@dataclass
class GcRequest:
    retention: Retention
    actor: str | None
    dry_run: bool = False
    thins_trees: bool = True
    spares_automatic: bool = True
    """No rule for paths applies to automatic savepoints."""
    tracked: Tracked | None = field(default_factory=Tracked)
    """The paths that git tracks, which rules for paths do not thin. With None, the rules thin all that they match."""
    trust: ages.Trust = field(default_factory=ages.Trust)
    holdings: Callable[[], InUse] = field(default=InUse)
    progress: Show = field(default=unseen)


class Collector:
    def __init__(self, database: Database, workspace: int, request: GcRequest) -> None:
        self._database, self._workspace, self._request = database, workspace, request
        self.report = Collection(request.dry_run)
        self._named: set[bytes] = set()
        """In a dry run, the chunks that would stay."""

    async def run(self) -> None:
        await self._decide()
        plan, dry_run = self._plan, self._request.dry_run
        self._reach, self._horizons = Reachability(plan.bases, plan.kept), plan.horizons()
        ranked = [rule._replace(kept=self._reach.ranks(rule.kept)) for rule in plan.rules()]
        self._rules = PathRules(ranked, self._request.tracked)
        await self._rules.load_moves(self._database, self._workspace)
        if not dry_run:
            await self._seal()
        if self._horizons or dry_run:
            await self._thin_files()
            await self._thin_entries()
            await self._thin_operations()
        if self._request.thins_trees:
            await self._thin_journal()
        await self._sweep()
        if not dry_run:
            await self._collect_objects()

    async def _decide(self) -> None:
        request, workspace, report = self._request, self._workspace, self.report
        planner = Planner(self._database, workspace, request.retention, request.thins_trees, request.tracked)
        request.progress("choosing what to keep")
        plan = self._plan = await planner.by_time(
            await ages.read(self._database, workspace, request.trust, request.dry_run)
        )
        # Mounts are asked after the plan has read the heads, since a file deleted by then cannot be opened later.
        holdings = await asyncio.to_thread(request.holdings)
        async with upkeep_locks.transaction(self._database, workspace) as connection:
            if not request.dry_run:
                await upkeep_locks.take(connection, upkeep_locks.VERSIONS, workspace)
            self._held, self._unsettled = set(holdings.inodes), await self._unsettled_elsewhere(connection, holdings)
            replaced = await connection.fetch(
                "select replaced from pgfs_data.rollback where ws = $1 and version <@ $2::int8multirange",
                workspace, as_view(self._unsettled),
            )  # fmt: skip
            await planner.complete(
                connection, plan, [*holdings.versions, *(row[0] for row in replaced)], request.spares_automatic
            )
            report.thinned_until = await connection.fetchval(
                "select max(o.at) from pgfs_data.log_in($1, $2) o", workspace, as_view(plan.fresh)
            )
            if not request.dry_run:
                await planner.record(connection, plan)
        report.notes += [
            f"No rule for paths applies in {paths.spelled(top)}: the index of its git repository cannot be read."
            for top in sorted(request.tracked.unknown if request.tracked and plan.windows else ())
        ]
        if (doubted := plan.ages.doubted(max(request.retention.moments, request.retention.deleted))) > 2 * DAY:
            report.notes.append(
                f"The clock has gained {doubted / DAY:,.0f} days that pgfs did not see pass. They made nothing older."
                " If the clock is right, pgfs gc --trust-clock counts them."
            )
        if plan.ages.is_newly_restored(request.retention.moments):
            report.notes.append(
                "History that came from a backup ages from its restore. pgfs gc --trust-clock thins it by its dates."
            )
        report.versions = sum(end - start for start, end in plan.fresh)
        report.savepoints, report.branches = [row["name"] for row in plan.savepoints], plan.branches

    async def _unsettled_elsewhere(self, connection: Connection, asked: InUse) -> Ranges:
        """The latest versions of each mount that gc cannot ask. Such a mount may hold open files deleted in them."""
        rows = await connection.fetch(
            "select greatest(m.settled + 1, pgfs_data.first_version(s.number)),"
            " pgfs_data.first_version(s.number + 1)"
            " from pgfs_data.member m join pgfs_data.branch b on b.workspace = $1"
            " and (b.lease_holder = m.id or b.id = m.branch and pgfs_data.is_recent(m.seen_at, $3))"
            " join pgfs_data.segment s on s.workspace = $1 and s.branch = b.id"
            " where m.workspace = $1 and m.id::text <> all($2)",
            self._workspace, asked.members, leases.REMEMBERED.total_seconds(),
        )  # fmt: skip
        return Ranges((row[0], row[1]) for row in rows)

    def _is_sealed(self, version: int) -> bool:
        return version <= self._horizons.get(segment_of(version), 0)

    async def _seal(self) -> None:
        workspace, plan = self._workspace, self._plan
        rows = await self._database.fetch(
            "select base, replaced from pgfs_data.segment where workspace = $1", workspace
        )
        # A new branch continues the chain of the batch that holds its base.
        needed = Ranges([*plan.kept, *((version, version + 1) for row in rows for version in row if version)])

        def is_needed(batch: Row) -> bool:
            return bool(needed.within(batch["first_version"], batch["last_version"] + 1))

        for horizon in sorted(self._horizons.values()):
            while True:
                self._request.progress("sealing the log")
                async with upkeep_locks.transaction(self._database, workspace) as connection:
                    batches = await sealing.unsealed_until(connection, workspace, horizon, ROWS_PER_STEP)
                    if not batches:
                        break
                    run = sealing.runs(batches, 2 * ROWS_PER_STEP)[0]
                    change = await sealing.seal(connection, workspace, run)
                    await seals.append(connection, workspace, "gc", self._request.actor, change)
                    await sealing.merge(connection, workspace, run, is_needed)

    async def _thin_files(self) -> None:
        after = 0
        while True:
            self._request.progress(f"thinning files: {self.report.rows:,} rows removed")
            async with upkeep_locks.transaction(self._database, self._workspace) as connection:
                if not (histories := await self._histories(connection, after)):
                    return
                thinning = self._thinned(histories, with_rules=True)
                if thinning.partial and not await self._note_partial(connection, thinning.partial):
                    thinning = self._thinned(histories, with_rules=False)
                await self._apply(connection, thinning.rewrite)
            after, self.report.files = max(histories), self.report.files + thinning.files
            self._named.update(thinning.chunks if self._request.dry_run else ())

    async def _histories(self, connection: Connection, after: int) -> dict[int, InodeHistory]:
        """The complete history of each of the next few inodes."""
        last = await connection.fetchval(scans.END_OF_NEXT_INODES, self._workspace, after, ROWS_PER_STEP)
        found: defaultdict[int, InodeHistory] = defaultdict(lambda: InodeHistory([], [], []))
        for row in await connection.fetch(scans.INODE_ROWS_BETWEEN, self._workspace, after, last):
            found[row["inode"]].inodes.append(row)
        for row in await connection.fetch(scans.BLOCK_ROWS_BETWEEN, self._workspace, after, last):
            if row["inode"] in found:
                found[row["inode"]].blocks.append(row)
        for row in await connection.fetch(
            "select o.* from unnest($2::bigint[]) wanted, pgfs_data.log_changes_of($1, wanted) o order by o.version",
            self._workspace, list(found),
        ):  # fmt: skip
            found[row["inode"]].changes.append(row)
        return found

    def _thinned(self, histories: dict[int, InodeHistory], with_rules: bool) -> Thinning:
        thinning = Thinning()
        thinner = FileThinner(self._reach, self._is_sealed, self._plan.before, self._retire, thinning)
        for inode, history in histories.items():
            is_held = inode in self._held or any(
                not row["nlink"] and row["last_version"] in self._unsettled for row in history.inodes
            )
            thinner.thin(history, is_held, self._rules.kept(history.changes) if with_rules else None)
        return thinning

    def _retire(self, operation: Row, rewrite: RowRewriter) -> None:
        """Removes an operation. If a merge may need to know which file it made from which, only that fact stays."""
        descends = operation["origin"] or (operation["replaced"] and operation["kind"] != "exchange")
        if not (descends and operation["version"] in self._plan.unmerged):
            rewrite.remove("operation", operation)
        elif operation["kind"] != "descent":
            unknown = dict.fromkeys(("change", "old_path", "actor", "process", "pid", "step"))
            rewrite.replace("operation", operation, kind="descent", path="/", **unknown)

    async def _note_partial(self, connection: Connection, ranks: Ranges) -> bool:
        """Records these trees as partly thinned. False if someone has begun to build on one of them since the plan."""
        versions = self._reach.versions(ranks)
        if self._request.dry_run:
            return True
        await upkeep_locks.take(connection, upkeep_locks.VERSIONS, self._workspace)
        if await connection.fetchval(
            "select true from (select base from pgfs_data.segment where workspace = $1 and number > $2"
            " union all select version from pgfs_data.pin where workspace = $1"
            " union all select version from pgfs_data.savepoint where workspace = $1 and created_at > $4) used(version)"
            " where version <@ $3::int8multirange limit 1",
            self._workspace, max(self._plan.bases), as_view(versions), self._plan.ages.now,
        ):  # fmt: skip
            return False
        await planner.add_thinned(connection, self._workspace, True, versions)
        return True

    async def _thin_entries(self) -> None:
        after: tuple[int, bytes] = (0, b"")
        while True:
            self._request.progress(f"thinning directories: {self.report.rows:,} rows removed")
            async with upkeep_locks.transaction(self._database, self._workspace) as connection:
                rows = await connection.fetch(scans.ENTRY_ROWS_OF_NEXT_NAMES, self._workspace, *after, ROWS_PER_STEP)
                if not rows:
                    return
                rewrite = RowRewriter()
                for _, own in groupby(rows, lambda row: (row["directory"], row["name"])):
                    self._thin_entry(list(own), rewrite)
                await self._apply(connection, rewrite)
            after = rows[-1]["directory"], rows[-1]["name"]

    def _thin_entry(self, rows: list[Row], rewrite: RowRewriter) -> None:
        """Thins the rows of one name. A removal stays only if it hides a row that stays."""
        named = Ranges()
        for row, ranks in zip(rows, self._reach.newest_in([row["version"] for row in rows]), strict=True):
            is_needed = bool(ranks) and (row["inode"] is not None or ranks[0][0] in named)
            if not (is_needed or self._reach.is_kept(row["version"])):
                rewrite.remove("entry_version", row)
            elif row["inode"] is not None:
                named.add(*self._reach.span(row["version"]))

    async def _thin_operations(self) -> None:
        """Keeps the first operation of each segment and edit, since later merges need them."""
        waiting = list(self._plan.thinned)[::-1]
        while waiting:
            self._request.progress(f"thinning the log: {self.report.rows:,} rows removed")
            some, room = Ranges(), 4 * ROWS_PER_STEP
            while waiting and len(some) < ROWS_PER_STEP:
                some.add(*waiting.pop())
            async with upkeep_locks.transaction(self._database, self._workspace) as connection:
                rows = await connection.fetch(
                    """
                    select o.* from unnest($2::int8multirange) with ordinality s(stretch, n),
                         lateral (select * from pgfs_data.log_forwards($1, lower(stretch), upper(stretch) - 1)
                                  where change is null and span is null
                                    and version <> pgfs_data.first_version(pgfs_data.segment_of(version))
                                  limit $3) o
                    order by n, o.version limit $3
                    """,
                    self._workspace, as_view(some), room,
                )  # fmt: skip
                rewrite = RowRewriter()
                for row in rows:
                    self._retire(row, rewrite)
                await self._apply(connection, rewrite)
            if len(rows) == room:
                waiting += some.within(rows[-1]["version"] + 1, 1 << 63)[::-1]

    async def _thin_journal(self) -> None:
        """Removes old records. A step stays while all its operations do, or while its inverse may still be run."""
        cutoff = self._plan.ages.recent(self._request.retention.journal).sql()
        old = """
            select id from pgfs_data.step s where workspace = $1 and not ended_at <@ (select pgfs_data.recent($2))
              and (thinned or not exists (select from pgfs_data.log_of_step($1, s.id)))
              and not exists (select from pgfs_data.effect
                              where step = s.id and workspace = $1 and inverse is not null and state <> 'undone')
        """
        if self._request.dry_run:
            self.report.steps = await self._database.value(f"select count(*) from ({old}) old", self._workspace, cutoff)
            return
        while count := await self._database.value(
            f"""
            with old as materialized ({old} limit $3),
                 effects as (delete from pgfs_data.effect where workspace = $1 and step in (select id from old)),
                 gone as (delete from pgfs_data.step where workspace = $1 and id in (select id from old) returning 1)
            select count(*) from gone
            """,
            self._workspace, cutoff, ROWS_PER_STEP,
        ):  # fmt: skip
            self.report.steps += count
        await self._database.fetch(
            "with reviews as (delete from pgfs_data.review where workspace = $1 and pgfs_data.is_thinned($1, source))"
            " delete from pgfs_data.decision where workspace = $1 and not at <@ (select pgfs_data.recent($2))"
            " and verdict <> 'waiting'",
            self._workspace, cutoff,
        )  # fmt: skip

    async def _sweep(self) -> None:
        report, database, workspace = self.report, self._database, self._workspace

        def note(count: int, size: int) -> None:
            report.chunks, report.bytes = report.chunks + count, report.bytes + size
            self._request.progress(f"removing content: {report.chunks:,} chunks")

        if self._request.dry_run:
            gone = [(row["branch"], row["name"]) for row in self._plan.savepoints]
            note(*await unused_chunks.measure_unnamed(database, workspace, self._named, gone))
        elif not await unused_chunks.sweep(database, workspace, note):
            report.notes.append("An import or a purge is under way, so some content is left for the next run.")

    async def _collect_objects(self) -> None:
        """A failure here becomes a note, since the rest of the run does not depend on it."""
        report, objects = self.report, ObjectCollector(self._database, self._workspace, self._request.progress)
        try:
            await objects.run()
        except PgfsError as error:
            objects.notes.append(Note(f"Object storage is left for the next run. {error.cause}", error.hint))
        report.objects, report.object_bytes, report.moved = objects.objects, objects.bytes, objects.moved
        report.notes += as_text(objects.notes)

    async def _apply(self, connection: Connection, rewrite: RowRewriter) -> None:
        if rewrite and not self._request.dry_run:
            change = await rewrite.apply(connection, self._workspace)
            await seals.append(connection, self._workspace, "gc", self._request.actor, change)
        self.report.rows += rewrite.shrinkage
