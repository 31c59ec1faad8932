"""Which tables and columns a backup contains, according to the database's catalog, and the SQL to copy their rows."""

from pgfs.store.pg.database import Database
from pgfs.store.soft_delete import TABLES
from pgfs.transfer.backup.records import NATIVE, Columns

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

# The columns that mean nothing in another database, or that a restore sets itself.
_LOCAL = {
    "workspace": ("id", "uuid", "name", "wal_timeline"),
    "branch": ("lease_epoch", "lease_holder"),
    "batch": ("writer",),
    "chunk": ("pack", "start", "size", "length"),  # a backup has each chunk's bytes, and needs no bucket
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


def _carrier(kind: str) -> str:
    """The type in which a column's values are sent and stored."""
    return kind if kind in NATIVE else "text"
