"""Changes and removes rows of history, for gc and purge."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pgfs.store.log import seals
from pgfs.store.log.tables import KEYS
from pgfs.store.pg.database import Connection, Row
from pgfs.store.private_server import checkpoint_pacing

_ROWS_PER_STATEMENT = 10_000


class RowRewriter:
    """Collects changes to the history tables, and applies them together.

    The rows must be in sealed batches, and the transaction must also append a seal. A row of "operation" is a
    `pgfs_data.log_row`, and any other is a whole row of its table.
    """

    def __init__(self) -> None:
        self.removed: defaultdict[str, list[Row]] = defaultdict(list)
        self.added: defaultdict[str, list[Sequence[Any]]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self.removed.values()))

    @property
    def shrinkage(self) -> int:
        return len(self) - sum(map(len, self.added.values()))

    def remove(self, table: str, row: Row) -> None:
        self.removed[table].append(row)

    def replace(self, table: str, row: Row, **columns: object) -> None:
        self.remove(table, row)
        self.added[table].append(tuple((dict(row) | columns).values()))

    async def apply(self, connection: Connection, workspace: int) -> int:
        """Returns what the seal's sum changes by."""
        change, disk = 0, checkpoint_pacing.disk_of(connection)
        for table, rows in self.removed.items():
            keys = KEYS[table]
            arrays = ", ".join(f"${n}::{'bytea' if key == 'name' else 'bigint'}[]" for n, key in enumerate(keys, 2))
            same = " and ".join(f"{key} = gone.{key}" for key in keys)
            query = (
                f"delete from pgfs_data.{table} where ctid = any(array("
                f"select (select ctid from pgfs_data.{table} where workspace = $1 and {same})"
                f" from unnest({arrays}) gone({', '.join(keys)}))) returning *"
            )
            for first in range(0, len(rows), _ROWS_PER_STATEMENT):
                await checkpoint_pacing.pace(connection, disk)
                columns = [[row[key] for row in rows[first : first + _ROWS_PER_STATEMENT]] for key in keys]
                change -= seals.total_of(table, await connection.fetch(query, workspace, *columns))
        for table, added in self.added.items():
            query = f"insert into pgfs_data.{table} select * from unnest($1::pgfs_data.{table}[]) returning *"
            for first in range(0, len(added), _ROWS_PER_STATEMENT):
                await checkpoint_pacing.pace(connection, disk)
                change += seals.total_of(
                    table, await connection.fetch(query, added[first : first + _ROWS_PER_STATEMENT])
                )
        return change
