"""Changes and removes rows of history, for gc and purge."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

from msgspec.structs import replace

from pgfs.model.clock import as_microseconds
from pgfs.model.operations import Attributes, Caller, Operation
from pgfs.store.log import runs, seals
from pgfs.store.log.tables import KEYS
from pgfs.store.pg.database import Connection, Row
from pgfs.store.private_server import checkpoint_pacing

T = TypeVar("T")

_ROWS_PER_STATEMENT = 10_000
_VERSION = 2
_BLANK = Attributes(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
_RUNS_HOLDING = """
    select o.*, r.version as run
    from (select distinct pgfs_data.run_end($1, wanted) from unnest($2::bigint[]) wanted where wanted > $3) found(last),
         lateral (select * from pgfs_data.operation where workspace = $1 and version = last offset 0) r,
         generate_series(0, coalesce(cardinality(r.earlier), 0)) back, pgfs_data.one_of_run(r, back) o
    order by o.version
"""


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
        change = 0
        for table, removed in self.removed.items():
            added = self.added[table]
            if table == "operation":
                removed, added = await _whole_runs(connection, workspace, removed, added)
            change -= await _delete(connection, workspace, table, removed)
            change += await _insert(connection, table, added)
        return change


async def _whole_runs(
    connection: Connection, workspace: int, removed: list[Row], added: list[Sequence[Any]]
) -> tuple[list[Row], list[Sequence[Any]]]:
    """Turns changes to single operations into changes to the rows that hold them."""
    gone = {row["version"] for row in removed}
    replacements = {row[_VERSION]: row for row in added}
    ends: list[Row] = []
    rows: list[Sequence[Any]] = []
    for versions in _pages(sorted(gone)):
        found = await connection.fetch(_RUNS_HOLDING, workspace, versions, ends[-1]["version"] if ends else 0)
        # Run by run: a new run must not reach into another batch.
        for _, run in groupby(found, lambda row: row["run"]):
            stored = list(run)
            ends.append(stored[-1])
            present = {row["version"]: tuple(row)[:-1] for row in stored}
            kept = {v: replacements.get(v, row) for v, row in present.items() if v in replacements or v not in gone}
            joined = runs.joined(list(map(_as_operation, kept.values())))
            rows += [(*kept[last.version], earlier) for last, earlier in joined]
    return ends, rows


def _as_operation(row: Sequence[Any]) -> Operation:
    """As much of a `log_row` as decides whether it fits into a run."""
    _, pid, version, at, inode, replaced, step, size, mode, kind, change, path, old_path, actor, process, *edit = row
    span, source, origin, detail = edit
    return Operation(
        kind, Caller(actor, process, pid, step), inode, path, replace(_BLANK, mode=mode, size=size),
        change=change, old_path=old_path, replaced=replaced, version=version, at=as_microseconds(at),
        span=span, source=source, origin=origin, detail=detail,
    )  # fmt: skip


async def _delete(connection: Connection, workspace: int, table: str, rows: list[Row]) -> int:
    keys, total = KEYS[table], 0
    arrays = ", ".join(f"${n}::{'bytea' if key == 'name' else 'bigint'}[]" for n, key in enumerate(keys, 2))
    same = " and ".join(f"{key} = gone.{key}" for key in keys)
    query = (
        f"delete from pgfs_data.{table} where ctid = any(array("
        f"select (select ctid from pgfs_data.{table} where workspace = $1 and {same})"
        f" from unnest({arrays}) gone({', '.join(keys)}))) returning *"
    )
    for page in _pages(rows):
        await checkpoint_pacing.pace(connection, checkpoint_pacing.disk_of(connection))
        columns = [[row[key] for row in page] for key in keys]
        total += seals.total_of(table, await connection.fetch(query, workspace, *columns))
    return total


async def _insert(connection: Connection, table: str, rows: list[Sequence[Any]]) -> int:
    query, total = f"insert into pgfs_data.{table} select * from unnest($1::pgfs_data.{table}[]) returning *", 0
    for page in _pages(rows):
        await checkpoint_pacing.pace(connection, checkpoint_pacing.disk_of(connection))
        total += seals.total_of(table, await connection.fetch(query, page))
    return total


def _pages(rows: list[T]) -> Iterator[list[T]]:
    return (rows[first : first + _ROWS_PER_STATEMENT] for first in range(0, len(rows), _ROWS_PER_STATEMENT))
