"""Which tables and columns a backup contains, according to the database's catalog, and the SQL to copy their rows."""

from collections.abc import Sequence

from pgfs.model.versions import View
from pgfs.store.log.tables import TABLES
from pgfs.store.pg.database import Database

Columns = list[tuple[str, str]]
"""Names and PostgreSQL types."""
NATIVE: dict[str, type] = {"integer": int, "bigint": int, "text": str, "bytea": bytes}
"""The types that MessagePack holds directly. All others are stored as text, which preserves json exactly."""

_LEFT_OUT = ("pin", "supervisor", "checkpoint", "tally")
CARRIED = tuple(table for table in reversed(TABLES) if table not in _LEFT_OUT)
"""The tables in a backup. Each comes after the tables that it refers to."""
HISTORY = {
    "batch": "last_version", "operation": "version", "inode_version": "version", "entry_version": "version",
    "block_version": "version",
}  # fmt: skip
"""The tables that batches append to, each with its version column. An increment has only their new rows."""
THINNING = ("thinned", "seal")
"""The records of gc's thinning. An increment leaves them out, since the earlier backups still have that history."""
CHUNK_USES = """
    select chunk, version
    from (select slices || ''::bytea, version from pgfs_data.block_version where workspace = $1 offset 0) b(packed),
         generate_series(0, octet_length(packed) - 48, 48) at,
         nullif(substring(packed from at + 17 for 32), decode(repeat('00', 32), 'hex')) chunk
"""
"""A query for each use of a chunk by a file, with the version of the row. pgfs_data.slices is far slower."""

# The columns that mean nothing in another database, or that a restore sets itself.
_LOCAL = {
    "workspace": ("id", "uuid", "name", "wal_timeline"),
    "branch": ("lease_epoch", "lease_holder"),
    "batch": ("writer",),
    "chunk": ("pack", "start", "size", "length", "base", "patch"),  # a backup has each chunk's whole bytes
}


async def catalog(database: Database) -> dict[str, Columns]:
    """The columns that a backup has of each table."""
    rows = await database.fetch(
        """
        select c.relname::text, a.attname::text, format_type(a.atttypid, null)
        from pg_class c join pg_attribute a on a.attrelid = c.oid
        where c.relnamespace = 'pgfs_data'::regnamespace and c.relkind in ('r', 'p')
          and a.attnum > 0 and not a.attisdropped and a.attgenerated = '' and a.attname <> 'workspace'
        order by a.attnum
        """
    )
    return {
        table: [(name, kind) for owner, name, kind in rows if owner == table and name not in _LOCAL.get(table, ())]
        for table in ("workspace", *CARRIED)
    }


def selecting(table: str, columns: Columns) -> str:
    listed = ", ".join(f'"{name}"::{_carrier(kind)}' for name, kind in columns)
    return f"select {listed} from pgfs_data.{table}"


def deleting(table: str) -> str:
    return f"delete from pgfs_data.{table} where workspace = $1"


def inserting(table: str, columns: Columns, constants: list[str]) -> str:
    """An INSERT whose arguments are a value for each of `constants`, and then an array for each of `columns`."""
    names = [f'"{name}"' for name, _ in columns]
    values = [f"${number}" for number, _ in enumerate(constants, 1)]
    values += [f'"{name}"::{kind}' for name, kind in columns]
    arrays = [f"${number}::{_carrier(kind)}[]" for number, (_, kind) in enumerate(columns, len(constants) + 1)]
    return (
        f"insert into pgfs_data.{table} ({', '.join(constants + names)})"
        f" select {', '.join(values)} from unnest({', '.join(arrays)}) given({', '.join(names)})"
    )


async def is_any_sealed(database: Database, workspace: int, versions: View) -> bool:
    """Whether gc or purge has sealed a batch that ends at one of these versions."""
    found = await database.value(
        "select true from pgfs_data.batch"
        " where workspace = $1 and digest is null and last_version <@ $2::int8multirange limit 1",
        workspace, versions,
    )  # fmt: skip
    return bool(found)


async def has_heads(database: Database, workspace: int, heads: Sequence[tuple[int, bytes]]) -> bool:
    """Whether a batch ends at each (version, chain). A head on a deleted branch that gc has erased is ignored."""
    return not await database.value(
        """
        select true from unnest($2::bigint[], $3::bytea[]) old(head, chain)
        join pgfs_data.segment s on s.workspace = $1 and s.number = pgfs_data.segment_of(old.head)
        where old.chain is distinct from (
            select chain from pgfs_data.batch where workspace = $1 and last_version = old.head)
        limit 1
        """,
        workspace, *zip(*heads, strict=True),
    )  # fmt: skip


async def rebuild_derived(database: Database, workspace: int) -> None:
    """Makes checkpoints and tallies for a restored workspace, since a backup has none. One of format 1 has no tasks."""
    await database.fetch("select pgfs_data.number_tasks($1)", workspace)
    await database.fetch(
        """
        select pgfs_data.checkpoint_if_wasteful($1, busy.directory, b.head)
        from (select directory from pgfs_data.entry_version where workspace = $1 and inode is null
              group by directory having count(*) > 100) busy, pgfs_data.branch b
        where b.workspace = $1 and b.deleted_at is null
        """,
        workspace,
    )
    await database.fetch(
        "select pgfs_data.fill_tally($1, min(first_version), max(last_version)) from pgfs_data.batch"
        " where workspace = $1 group by pgfs_data.segment_of(last_version)",
        workspace,
    )


def _carrier(kind: str) -> str:
    """The type in which a column's values are sent and stored."""
    return kind if kind in NATIVE else "text"
