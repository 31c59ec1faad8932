"""Shrinks a table of the private server without a second copy of it, and without holding up readers or writers.

Rows are deleted and inserted again, the last first. After a vacuum, PostgreSQL fills the earliest free pages, and
each vacuum cuts off the empty end. So when all rows have moved, at most one round's worth of pages is unused.
That is safe for deleting.LARGE_TABLES, whose rows change only within rewriting.step(), or go with their workspace.
"""

from pgfs.config import MIB
from pgfs.store.database import Database
from pgfs.upkeep import rewriting

_BYTES_PER_STEP = 4 * MIB
_PAGES_PER_LOOK = 64
_LEAST_ROUNDS = 8


def _row_bytes(table: str) -> str:
    """An expression for row `t`. The size of a chunk's whole row would fetch its data."""
    return "coalesce(pg_column_size(t.data), 0) + 72" if table == "chunk" else "pg_column_size(t.*) + 8"


async def size_of(database: Database, table: str) -> int:
    """Without its indexes."""
    return int(await database.value("select pg_table_size($1::text::regclass)", f"pgfs_data.{table}"))


async def size_of_rows(database: Database, table: str) -> int:
    return int(await database.value(f"select coalesce(sum({_row_bytes(table)}), 0) from pgfs_data.{table} t"))


async def shrink(database: Database, table: str, goal: int) -> bool:
    """Returns whether it came near that size."""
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
    async with rewriting.step(database, workspace) as connection:
        await connection.execute("set local session_replication_role = replica")  # to triggers, nothing is deleted
        # Or an erasure of the workspace could miss the new rows.
        await connection.execute("select from pgfs_data.workspace where id = $1 for key share", workspace)
        await connection.execute(
            f"with gone as (delete from pgfs_data.{table} where ctid = any($2::tid[]) and workspace + 0 = $1"
            f" returning *) insert into pgfs_data.{table} select * from gone",
            workspace, places,
        )  # fmt: skip
