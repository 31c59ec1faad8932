"""The results of `db sql`, `db diff` and `db restore`."""

from typing import Any, Literal, get_args

import msgspec

from pgfs.util.text import count

Change = Literal["added", "changed", "deleted"]

_MARKS = {"added": "+", "changed": "~", "deleted": "-"}
_LONGEST_DEFINITIONS = 160


class DatabaseRows(msgspec.Struct, frozen=True):
    """The result of a query's last statement."""

    columns: list[str]
    types: list[str]
    rows: list[tuple[Any, ...]]
    """Each value is an int, float, bool, bytes or None, or else the text that PostgreSQL prints for it."""
    status: str
    """Such as "UPDATE 3"."""


class SchemaChange(msgspec.Struct, frozen=True):
    database: str
    """One server can hold further databases, as made by CREATE DATABASE."""
    kind: str
    """Such as table, column, index, constraint, view, function, type or sequence."""
    name: str
    change: Change | Literal["renamed"]
    old: str | None = None
    """Its former definition, or after a rename its former name."""
    new: str | None = None


class TableChange(msgspec.Struct, frozen=True):
    """Counts of rows. In a table without a key, a changed row counts as one deleted and one added."""

    database: str
    table: str
    added: int
    changed: int
    deleted: int


class RowChange(msgspec.Struct, frozen=True):
    database: str
    table: str
    change: Change
    key: list[str]
    """The columns that identify the row, if the table has a key."""
    old: dict[str, Any] | None
    new: dict[str, Any] | None

    def describe(self, own_database: str) -> str:
        """One line. Of a changed row it has only the key, any new columns, and the values that differ."""
        old, new = self.old or {}, self.new or {}
        if self.change == "changed":
            cells = [f"{name}={_spelled(new[name])}" for name in new if name in self.key or name not in old]
            cells += [
                f"{name}: {_spelled(old[name])} -> {_spelled(new[name])}"
                for name in new
                if old.get(name, new[name]) != new[name]
            ]
            cells += ["(equal values, written differently)"] * (old == new)
        else:
            cells = [f"{name}={_spelled(value)}" for name, value in (old or new).items()]
        return f"{_MARKS[self.change]} {_label(own_database, self.database, self.table)}  {'  '.join(cells)}"


class DatabaseDiff(msgspec.Struct, frozen=True):
    name: str
    old: str
    new: str
    """The two versions."""
    schema: list[SchemaChange] = []
    tables: list[TableChange] = []
    error: str | None = None
    """In the report of a task or a review: why the database could not be compared."""

    @property
    def is_empty(self) -> bool:
        return not (self.schema or self.tables or self.error)

    @property
    def summary(self) -> str:
        """As in "db shop: 1 schema change, rows +2 ~0 -7"."""
        added, changed, deleted = (sum(getattr(each, kind) for each in self.tables) for kind in get_args(Change))
        parts = [count(len(self.schema), "schema change")] * bool(self.schema)
        parts += [f"rows +{added:,} ~{changed:,} -{deleted:,}"] * bool(self.tables)
        return f"db {self.name}: {'not compared' if self.error else ', '.join(parts) or 'no changes'}"

    def label(self, database: str, name: str) -> str:
        return _label(self.name, database, name)

    def describe(self, change: SchemaChange) -> str:
        """One line, as in "changed column item.price: integer -> bigint"."""
        name = change.name if change.kind == "database" else self.label(change.database, change.name)
        if change.change == "renamed":
            return f"renamed {change.kind} {change.old} to {name}"
        texts = [" ".join(each.split()) for each in (change.old, change.new) if each is not None]
        detail = (
            " -> ".join(each or "plain" for each in texts)
            if any(texts) and sum(map(len, texts)) <= _LONGEST_DEFINITIONS
            else ""
        )
        return f"{change.change} {change.kind} {name}{': ' * bool(detail)}{detail}"


class DatabaseRestore(msgspec.Struct, frozen=True):
    name: str
    source: str
    """The version that it is taken from."""
    before: str
    tables: list[str]
    """Empty for the whole database."""
    undo: list[str] | None = None
    """The arguments of the pgfs command that takes it back. None if nothing was changed."""
    diff: DatabaseDiff | None = None
    """After a dry run, and for an attached database, what the restore changes."""
    dry_run: bool = False
    address: str | None = None
    """For an attached database, USER@HOST:PORT/DATABASE."""
    warnings: list[str] = []


def _label(own_database: str, database: str, name: str) -> str:
    return name if database == own_database else f"{name} (in {database})"


def _spelled(value: object) -> str:
    return msgspec.json.encode(value).decode()
