"""Makes the room that removed rows took usable again, and gives it back to the disk where that is quick."""

import contextlib

from pgfs.errors import PgfsError
from pgfs.store.database import Database
from pgfs.store.deleting import TABLES

QUICK_BYTES = 256 << 20
"""A table with no more than this in it is rewritten in a second or two, while all that use it wait."""
_WORTH_BYTES = 256 << 10
_BYTES_PER_ROW = 120  # its header, and its share of the indexes


async def reclaim(database: Database, is_forced: bool, is_secret: bool = False) -> list[str]:
    """Returns the tables that it would have liked to rewrite. After a purge that is all, to be rid of dead rows."""
    left = []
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
        await database.fetch(f"vacuum (analyze) {name}")
        if size < _WORTH_BYTES and not is_secret:
            continue
        live = await _live_bytes(database, table)
        if (
            is_forced
            or is_secret
            or 2 * live < await database.value("select pg_total_relation_size($1::text::regclass)", name)
        ):
            is_allowed = is_forced or live <= QUICK_BYTES
            if not (is_allowed and await _rewrite(database, name, is_forced)):
                left.append(table)
    return left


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


async def _rewrite(database: Database, name: str, is_patient: bool) -> bool:
    """While it waits for its lock, all others wait behind it."""
    with contextlib.suppress(PgfsError):
        async with database.connection() as connection:
            await connection.execute(f"set lock_timeout = '{30_000 if is_patient else 300}ms'")
            try:
                await connection.execute(f"vacuum full {name}")
            finally:
                await connection.execute("reset lock_timeout")
        return True
    return False
