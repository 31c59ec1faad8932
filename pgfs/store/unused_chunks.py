"""Removes the chunks that no file and no attachment refers to. gc keeps one while it is the base of a patch."""

from collections.abc import Callable, Collection

from pgfs.store import upkeep_locks
from pgfs.store.log.segments import SEGMENT_END
from pgfs.store.pg.database import Connection, Database

_CHUNKS_PER_STEP = 400  # their pages go through the write-ahead log, which may have little room

_IN_SLICES = """
    select substring(packed from at + 17 for 32)
    from (select slices || ''::bytea from {rows} offset 0) r(packed),
         generate_series(0, octet_length(packed) - 48, 48) at
"""
_IN_ATTACHMENTS = """
    select decode(hash, 'hex') from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a,
                                    jsonb_array_elements_text(a -> 'chunks') hash
    where s.workspace = $1 and s.attachments <> '[]'
"""
_NAMED = _IN_SLICES.format(rows="pgfs_data.block_version where workspace = $1") + " union all " + _IN_ATTACHMENTS
_NAMED_SINCE = _IN_SLICES.format(
    rows="""pgfs_data.stamped_inodes($1, $2) stamped,
            lateral (select * from pgfs_data.block_version
                     where workspace = $1 and inode = stamped and version <@ $2::int8multirange offset 0) b"""
)
_PURGED = "select count(*) from pgfs_data.seal where workspace = $1 and kind = 'purge'"
_STAGING = "select true from pgfs_data.pin where workspace = $1 and version is null limit 1"
"""Finds a writer that stores chunks before their rows. gc's planner has removed the expired pins."""
_WRITTEN = f"""
    (select range_agg(int8range(pgfs_data.first_version(number), {SEGMENT_END}, '[]'))
     from pgfs_data.segment s where workspace = $1)
"""


async def sweep(database: Database, workspace: int, note: Callable[[int, int], None]) -> bool:
    """Removes unused chunks in short transactions, each of which spares chunks that writers have reused meanwhile.

    Writers wait only for one such transaction. Returns False if an import or a purge made it stop early.
    """
    async with database.connection() as connection, connection.transaction(isolation="repeatable_read", readonly=True):
        seen = await connection.fetchval(f"select {_WRITTEN}", workspace)
        purged = await connection.fetchval(_PURGED, workspace)
        query = f"""
            with unnamed as materialized (select hash from pgfs_data.chunk where workspace = $1 except ({_NAMED}))
            select hash from unnamed
            order by (select true from pgfs_data.chunk c where c.base = unnamed.hash and c.workspace + 0 = $1 limit 1)
                     nulls first
        """  # a base comes after its patches
        unnamed, revived = await connection.cursor(query, workspace), set[bytes]()
        while rows := await unnamed.fetch(_CHUNKS_PER_STEP):
            async with upkeep_locks.transaction(database, workspace) as step:
                await upkeep_locks.take(step, upkeep_locks.CHUNKS, workspace)
                # A purge puts new chunks into old rows, and an import stores chunks before their rows.
                if await step.fetchval(_STAGING, workspace) or await step.fetchval(_PURGED, workspace) != purged:
                    return False
                query = f"select w, w - $2::int8multirange from {_WRITTEN} g(w)"
                [(written, since)] = await step.fetch(query, workspace, seen)
                revived.update(
                    row[0] for row in await step.fetch(f"{_NAMED_SINCE} union {_IN_ATTACHMENTS}", workspace, since)
                )
                removed = await _remove(step, workspace, {row[0] for row in rows} - revived)
            seen = written
            note(*removed)
    return True


async def remove_unnamed(connection: Connection, workspace: int, hashes: Collection[bytes]) -> None:
    """Removes those of the chunks that nothing refers to, bases too. The caller must hold upkeep_locks.CHUNKS."""
    rows = await connection.fetch(f"select unnest($2::bytea[]) intersect ({_NAMED})", workspace, list(hashes))
    unnamed = set(hashes) - {row[0] for row in rows}
    await _remove(connection, workspace, unnamed)
    await connection.execute("select pgfs_data.unpatch($1, $2)", workspace, list(unnamed))
    # Only patches that are damaged can be left, and they must not keep a purged base.
    await connection.execute("delete from pgfs_data.chunk where workspace = $1 and hash = any($2)", workspace, unnamed)


async def measure_unnamed(
    database: Database, workspace: int, named: set[bytes], savepoints: Collection[tuple[int, str]]
) -> tuple[int, int]:
    """For a dry run: how many chunks and bytes would go, if files use only `named` and `savepoints` are gone."""
    count = size = 0
    async with database.connection() as connection, connection.transaction(readonly=True):
        query = f"{_IN_ATTACHMENTS} and (s.branch, s.name) not in (select * from unnest($2::integer[], $3::text[]))"
        attached = await connection.fetch(
            query, workspace, [each[0] for each in savepoints], [each[1] for each in savepoints]
        )
        named.update(row[0] for row in attached)
        query = "select hash, base from pgfs_data.chunk where workspace = $1 and base is not null"
        async for digest, base in connection.cursor(query, workspace, prefetch=10_000):
            if digest in named:
                named.add(base)
        query = "select hash, coalesce(pg_column_size(data), size) from pgfs_data.chunk where workspace = $1"
        async for digest, stored in connection.cursor(query, workspace, prefetch=10_000):
            if digest not in named:
                count, size = count + 1, size + stored
    return count, size


async def _remove(connection: Connection, workspace: int, hashes: set[bytes]) -> tuple[int, int]:
    """Spares the bases of the patches that stay."""
    row = await connection.fetchrow(
        "with needed as materialized (select base from pgfs_data.chunk"
        " where base = any($2) and workspace + 0 = $1 and hash not in (select unnest($2::bytea[]))),"
        " gone as (delete from pgfs_data.chunk"
        " where workspace = $1 and hash = any($2) and hash not in (select base from needed)"
        " returning coalesce(pg_column_size(data), size) as bytes)"
        " select count(*), coalesce(sum(bytes), 0) from gone",
        workspace, list(hashes),
    )  # fmt: skip
    assert row
    return row[0], row[1]
