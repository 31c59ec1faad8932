"""Reclaims the space of deleted rows, and returns it to the disk if that is quick or the disk is nearly full.

A small table is rewritten with VACUUM FULL. A large table of the private server is shrunk in place, which needs no room
for a copy and blocks neither readers nor writers.
"""

import contextlib

from pgfs.config import MIB
from pgfs.errors import PgfsError
from pgfs.store import upkeep_locks
from pgfs.store.log.tables import LARGE_TABLES, TABLES
from pgfs.store.pg.database import Database

_BYTES_PER_STEP = 4 * MIB
_PAGES_PER_LOOK = 64
_LEAST_ROUNDS = 8


def _row_bytes(table: str) -> str:
    """SQL for the size of row `t`. A chunk is special, since measuring its whole row would fetch its data."""
    return "coalesce(pg_column_size(t.data), 0) + 72" if table == "chunk" else "pg_column_size(t.*) + 8"


async def size_of(database: Database, table: str) -> int:
    """A table's size on disk, without its indexes."""
    return int(await database.value("select pg_table_size($1::text::regclass)", f"pgfs_data.{table}"))


async def size_of_rows(database: Database, table: str) -> int:
    return int(await database.value(f"select coalesce(sum({_row_bytes(table)}), 0) from pgfs_data.{table} t"))


async def shrink(database: Database, table: str, goal: int) -> bool:
    """Shrinks a table in place. Returns whether it came near `goal` bytes.

    It deletes rows and inserts them again, the last ones first. After a vacuum, PostgreSQL fills the earliest free
    pages, and each vacuum cuts off the empty end of the file. So once all rows have moved, at most one round's worth of
    pages is unused. This is safe only for LARGE_TABLES, whose rows change only within upkeep_locks.transaction() or are
    deleted with their workspace.
    """
    start = size = await size_of(database, table)
    per_round = max(min(start - goal, goal) // _LEAST_ROUNDS, _BYTES_PER_STEP)
    end = await database.value("select pg_relation_size($1::text::regclass) / 8192", f"pgfs_data.{table}")
    waiting: list[tuple[int, tuple[int, int], int]] = []
    while (end or waiting) and size > goal + per_round // 2:
        moved = 0
        while (end or waiting) and moved < per_round:
            if not waiting:
                first = max(end - _PAGES_PER_LOOK, 0)
                waiting, end = await _rows(database, table, first, end), first
                continue
            workspace, places, before = waiting[-1][0], [], moved
            while waiting and waiting[-1][0] == workspace and moved - before < _BYTES_PER_STEP:
                _, place, length = waiting.pop()
                places.append(place)
                moved += length
            await _move(database, table, workspace, places)
            if await size_of(database, table) > size + 2 * _BYTES_PER_STEP:
                break
        await database.vacuum(table, "index_cleanup on")
        if (size := await size_of(database, table)) > start + 2 * _BYTES_PER_STEP:
            return False  # a long reader, such as a backup, keeps the old rows
    return size <= goal + 2 * per_round


async def _rows(database: Database, table: str, first: int, end: int) -> list[tuple[int, tuple[int, int], int]]:
    """The workspace, place and size of each row in those pages."""
    rows = await database.fetch(
        f"select workspace, ctid, {_row_bytes(table)} from pgfs_data.{table} t"
        " where ctid >= $1::tid and ctid < $2::tid order by workspace, ctid",
        (first, 0), (end, 0),
    )  # fmt: skip
    return [(row[0], row[1], row[2]) for row in rows]


async def _move(database: Database, table: str, workspace: int, places: list[tuple[int, int]]) -> None:
    async with upkeep_locks.transaction(database, workspace) as connection:
        await connection.execute("set local session_replication_role = replica")  # so that triggers do not fire
        # Without this lock, erasing the workspace at the same time could miss the new rows.
        await connection.execute("select from pgfs_data.workspace where id = $1 for key share", workspace)
        await connection.execute(
            f"with gone as (delete from pgfs_data.{table} where ctid = any($2::tid[]) and workspace + 0 = $1"
            f" returning *) insert into pgfs_data.{table} select * from gone",
            workspace, places,
        )  # fmt: skip


QUICK_BYTES = 256 * MIB
"""A table with at most this much live data is rewritten in a second or two, during which its users wait."""
_WORTH_BYTES, _WORTH_MOVING_BYTES = 256 << 10, 4 * MIB
_BYTES_PER_ROW = 120  # its header, and its share of the indexes
_PACKED, _WASTEFUL = 1.09, 1.15  # the size of a table's files, as a multiple of its rows'


def is_short_of_room(database: Database) -> bool:
    return bool(database.disk and database.disk.level() != "ok")


async def reclaim(database: Database, is_forced: bool, is_secret: bool = False, freed: int = 0) -> list[str]:
    """Vacuums all tables. Returns those that should have been rewritten, but could not be.

    With `is_secret`, as after a purge, every table should be rewritten to destroy its dead rows. `freed` is the size of
    the chunks that have just been removed.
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
    """A low estimate of the bytes that reclaim() would free on a nearly full disk."""
    total = 0
    for table in LARGE_TABLES:
        size = await size_of(database, table)
        total += max(size - int(await size_of_rows(database, table) * _WASTEFUL), 0)
    return total


async def in_buckets(database: Database) -> dict[str, int]:
    """For each workspace, the stored bytes that are not in the database."""
    rows = await database.fetch(
        "select w.name, sum(c.size) from pgfs_data.chunk c join pgfs_data.workspace w on w.id = c.workspace"
        " where c.pack is not null group by 1"
    )
    return {row[0]: row[1] for row in rows}


async def _compact(database: Database, table: str, unused: int, live: int) -> bool:
    rows = await size_of_rows(database, table)
    size = await size_of(database, table)
    goal = max(min(int(rows * _PACKED), size - unused), rows)
    if not await shrink(database, table, goal):
        return False
    return table == "chunk" or await _rewrite(database, f"reindex table pgfs_data.{table}", max(live - rows, 0), True)


async def _live_bytes(database: Database, table: str) -> int:
    if table == "chunk":  # its rows are mostly out of line, where the statistics do not look
        stored = "coalesce(pg_column_size(data), pg_column_size(patch), 0)"
        query = f"select coalesce(sum({stored} + {_BYTES_PER_ROW}), 0) from pgfs_data.chunk"
        return int(await database.value(query))
    estimate = await database.value(
        f"select greatest(reltuples, 0) * ({_BYTES_PER_ROW} + coalesce((select 2 * sum(avg_width) from pg_stats"
        " where schemaname = 'pgfs_data' and tablename = $1), 0))"
        " from pg_class where oid = ('pgfs_data.' || $1)::regclass",
        table,
    )
    return int(estimate)


async def _rewrite(database: Database, statement: str, size: int, is_patient: bool) -> bool:
    """Runs a statement that copies `size` bytes, if there is room. False if there is none, or if it fails.

    It waits only briefly for its lock unless `is_patient`, since all other queries queue behind it.
    """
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
