"""Makes the room that removed rows took usable again, and gives it back to the disk where that is quick or needed."""

import contextlib

from pgfs.config import MIB
from pgfs.errors import PgfsError
from pgfs.store.database import Database
from pgfs.store.deleting import LARGE_TABLES, TABLES
from pgfs.upkeep import compaction

QUICK_BYTES = 256 * MIB
"""A table with no more than this in it is rewritten in a second or two, while all that use it wait."""
_WORTH_BYTES, _WORTH_MOVING_BYTES = 256 << 10, 4 * MIB
_BYTES_PER_ROW = 120  # its header, and its share of the indexes
_PACKED, _WASTEFUL = 1.09, 1.15  # the size of a table's files, as a multiple of its rows'


def is_short_of_room(database: Database) -> bool:
    return bool(database.disk and database.disk.level() != "ok")


async def reclaim(database: Database, is_forced: bool, is_secret: bool = False, freed: int = 0) -> list[str]:
    """Returns the tables that it would have liked to rewrite. After a purge that is all, to be rid of dead rows.

    `freed` is the size of the chunks that have just been removed.
    """
    disk, left = database.disk, []
    is_short = is_short_of_room(database)
    for table in TABLES:
        name = f"pgfs_data.{table}"
        row = await database.row(
            "select pg_has_role(relowner, 'usage'), pg_total_relation_size(oid)"
            " from pg_class where oid = $1::text::regclass",
            name,
        )
        assert row
        is_owner, size = row
        if not is_owner:
            return list(TABLES)
        await database.vacuum(table, "analyze")
        if size < _WORTH_BYTES and not is_secret:
            continue
        live = await _live_bytes(database, table)
        shrunk = await database.value("select pg_total_relation_size($1::text::regclass)", name)
        unused = max(shrunk - int(live * _WASTEFUL), (freed - size + shrunk) * (table == "chunk"))
        if not (is_forced or is_secret or 2 * live < shrunk or (is_short and unused > _WORTH_MOVING_BYTES)):
            continue
        if (is_forced or live <= QUICK_BYTES) and await _rewrite(database, f"vacuum full {name}", live, is_forced):
            continue
        may_move = disk and (is_forced or is_short) and table in LARGE_TABLES
        if not (may_move and await _compact(database, table, unused, live)) or is_secret:
            left.append(table)
    if disk:
        disk.forget_advice()
        disk.maintain()
        if is_short:  # the write-ahead log has grown meanwhile, and only a checkpoint removes its surplus
            await database.fetch("checkpoint")
    return left


async def unused_bytes(database: Database) -> int:
    """At least about so much would reclaim() give back on a disk that is short of room."""
    total = 0
    for table in LARGE_TABLES:
        size = await compaction.size_of(database, table)
        total += max(size - int(await compaction.size_of_rows(database, table) * _WASTEFUL), 0)
    return total


async def in_buckets(database: Database) -> dict[str, int]:
    """For each workspace, the stored bytes that are not in the database."""
    rows = await database.fetch(
        "select w.name, sum(c.size) from pgfs_data.chunk c join pgfs_data.workspace w on w.id = c.workspace"
        " where c.pack is not null group by 1"
    )
    return {row[0]: row[1] for row in rows}


async def age_of_history(database: Database, workspace: int) -> float:
    """In seconds."""
    first = "select at from pgfs_data.operation where workspace = $1 order by version limit 1"
    return float(await database.value(f"select extract(epoch from now() - ({first}))", workspace) or 0)


async def _compact(database: Database, table: str, unused: int, live: int) -> bool:
    rows = await compaction.size_of_rows(database, table)
    size = await compaction.size_of(database, table)
    goal = max(min(int(rows * _PACKED), size - unused), rows)
    if not await compaction.shrink(database, table, goal):
        return False
    return table == "chunk" or await _rewrite(database, f"reindex table pgfs_data.{table}", max(live - rows, 0), True)


async def _live_bytes(database: Database, table: str) -> int:
    if table == "chunk":  # its rows are mostly out of line, where the statistics do not look
        query = f"select coalesce(sum(coalesce(pg_column_size(data), 0) + {_BYTES_PER_ROW}), 0) from pgfs_data.chunk"
        return int(await database.value(query))
    estimate = await database.value(
        f"select greatest(reltuples, 0) * ({_BYTES_PER_ROW} + coalesce((select 2 * sum(avg_width) from pg_stats"
        " where schemaname = 'pgfs_data' and tablename = $1), 0))"
        " from pg_class where oid = ('pgfs_data.' || $1)::regclass",
        table,
    )
    return int(estimate)


async def _rewrite(database: Database, statement: str, size: int, is_patient: bool) -> bool:
    """It needs room for a copy of that size. While it waits for its lock, all others wait behind it."""
    if database.disk and not database.disk.fits_copy(int(size * _WASTEFUL)):
        return False
    with contextlib.suppress(PgfsError):
        async with database.connection() as connection:
            await connection.execute(f"set lock_timeout = '{30_000 if is_patient else 300}ms'")
            try:
                await connection.execute(statement)
            finally:
                await connection.execute("reset lock_timeout")
        return True
    return False
