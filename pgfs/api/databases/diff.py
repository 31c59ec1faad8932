"""`pgfs db diff`: compares a database at two versions."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from pgfs.api.attached import moments
from pgfs.api.databases import past, row_diff, schema, snapshot_edits
from pgfs.api.databases.changed_pages import ChangedPages
from pgfs.api.databases.past import PastDatabase
from pgfs.api.databases.row_diff import Rows, Values
from pgfs.api.databases.schema import Heap, Item, Table
from pgfs.api.databases.session import Session
from pgfs.api.history import History
from pgfs.errors import PgfsError
from pgfs.history.edits import rollback
from pgfs.model.database_changes import Change, DatabaseDiff, RowChange, SchemaChange, TableChange
from pgfs.model.dsn import Dsn
from pgfs.model.progress import Show, unseen
from pgfs.model.refs import Ref
from pgfs.model.versions import missing_from, spell

OnRow = Callable[[RowChange], object]


class Side(NamedTuple):
    """One of a server's databases. It has no session if it does not exist at that version."""

    session: Session | None
    definitions: dict[Item, str]
    tables: dict[str, Table]


def diff_database(
    history: History,
    name: str,
    old: str | None = None,
    new: str = "now",
    *,
    on_row: OnRow | None = None,
    progress: Show = unseen,
) -> DatabaseDiff:
    """The changes of a database's schema, and the counts of rows added, changed and deleted in each table.

    `old` defaults to the savepoint that a rollback would return to. `on_row` is called with each row that differs.
    """
    connection = history.connection
    snapshot_edits.catch_up(history, name, *filter(None, (old, new)))
    _, before = connection.call(
        rollback.target(connection.database, history.branch, None if old is None else Ref.here(old))
    )
    if old and moments.of_ref(history, old):
        before = moments.version_of(history, name, old)
    after = moments.version_of(history, name, new)
    if not (found := between(history, name, before, after, on_row=on_row, progress=progress)):
        raise PgfsError(
            f"There is no database {name!r}, neither at {old or spell(before)} nor at {new}.", "pgfs db list"
        )
    return found


def between(
    history: History,
    name: str,
    old: int,
    new: int,
    only: Collection[str] = (),
    on_row: OnRow | None = None,
    progress: Show = unseen,
) -> DatabaseDiff | None:
    """None if neither version has the database. `only` limits it to these tables, with their parts."""
    report = DatabaseDiff(name, str(old), str(new))
    progress("Starting")
    with past.databases_to_compare(history, name, old, new) as (before, after):
        if not (before or after):
            return None
        views = history.view(spell(old)), history.view(spell(new))
        is_linear = not (missing_from(*views) and missing_from(*views[::-1]))
        pages, own = ChangedPages.of(before, after), next(filter(None, (before, after))).dsn.settings["dbname"]
        old_oids, new_oids = _databases(history, before), _databases(history, after)
        for database in [own] if only else sorted(old_oids | new_oids, key=lambda each: (each != own, each)):
            label, oids = name if database == own else database, (old_oids.get(database), new_oids.get(database))
            if None in oids and database not in ("postgres", "template1"):
                report.schema.append(SchemaChange(label, "database", label, "deleted" if oids[0] else "added"))
            if pages and oids[0] and oids[1] and pages.is_same_database(oids[0], oids[1]):
                continue
            with (
                _side(history, before if oids[0] else None, database) as one,
                _side(history, after if oids[1] else None, database) as other,
            ):
                pair = _Pair(label, one, other, pages, is_linear, only)
                report.schema.extend(pair.schema_changes)
                report.tables.extend(pair.table_changes(on_row, progress))
    return report


def _databases(history: History, server: PastDatabase | None) -> dict[str, int]:
    if not server:
        return {}
    with Session(history.connection, Dsn(server.dsn.settings | {"dbname": "template1"})) as session:
        rows = session.rows("select datname, oid from pg_database where datallowconn and datconnlimit <> -2")
    return {row[0]: row[1] for row in rows}


@contextlib.contextmanager
def _side(history: History, server: PastDatabase | None, database: str) -> Iterator[Side]:
    if not server:
        yield Side(None, {}, {})
        return
    with Session(history.connection, Dsn(server.dsn.settings | {"dbname": database})) as session:
        session.execute("begin isolation level repeatable read read only")
        yield Side(session, schema.definitions(session), schema.tables(session))


class _Pair:
    """One of the server's databases at both versions."""

    def __init__(
        self, database: str, old: Side, new: Side, pages: ChangedPages | None, is_linear: bool, only: Collection[str]
    ) -> None:
        self._database, self._sides, self._pages, self._is_linear = database, (old, new), pages, is_linear
        self._tables = list(self._matched(follows_renames=not only))
        renames = {}
        for before, after in self._tables:
            if before and after:
                renames[Item("table", before.name, None)] = Item("table", after.name, None)
                for was, column in self._columns(before, after).items():
                    if was != column:
                        renames[Item("column", before.name, was)] = Item("column", after.name, column)
        renames = {was: item for was, item in renames.items() if was != item and was in old.definitions}
        definitions = [
            {item: text for item, text in side.definitions.items() if not only or item.relation in only}
            for side in (old, new)
        ]
        self.schema_changes = list(schema.changes(database, definitions[0], definitions[1], renames))
        self._tables = [pair for pair in self._tables if not only or next(filter(None, pair)).name in only]
        types = [
            {
                (item, text)
                for item, text in side.definitions.items()
                if item.kind == "type" or item.relation in composites
            }
            for side in (old, new)
            for composites in [{item.relation for item in side.definitions if item.kind == "type"} - {None}]
        ]
        self._has_same_types = types[0] == types[1]

    def table_changes(self, on_row: OnRow | None, progress: Show) -> Iterator[TableChange]:
        for old, new in self._tables:
            name = next(filter(None, (new, old))).name
            progress(f"Comparing {name}")
            if change := self._compare(name, old, new, on_row):
                yield change

    def _compare(self, name: str, old: Table | None, new: Table | None, on_row: OnRow | None) -> TableChange | None:
        if old and new:
            columns = self._columns(old, new)
            shared = (
                key for key in old.keys if {columns.get(each) for each in key} in [set(other) for other in new.keys]
            )
            key = next(shared, [])
        else:
            table = next(filter(None, (old, new)))
            columns, key = {each: each for each in table.columns}, next(iter(table.keys), [])
        old_heaps, new_heaps = self._heaps(old, new, columns)
        (before, after), new_key = (side.session for side in self._sides), [columns[each] for each in key]

        def show(change: Change, old_values: Values, new_values: Values) -> None:
            assert on_row
            on_row(RowChange(self._database, name, change, new_key if new_values else key, old_values, new_values))

        counts = row_diff.compare(
            Rows(before, old_heaps, [*old.columns], [*columns], key) if before and old and old_heaps else None,
            Rows(after, new_heaps, [*new.columns], [*columns.values()], new_key)
            if after and new and new_heaps
            else None,
            show if on_row else None,
        )
        change = TableChange(self._database, name, counts["added"], counts["changed"], counts["deleted"])
        return change if counts.total() else None

    def _heaps(
        self, old: Table | None, new: Table | None, columns: dict[str, str]
    ) -> tuple[dict[str, list[range] | None], dict[str, list[range] | None]]:
        """The pages to read on each side. Recovery empties an unlogged table, so that is left out of both."""
        sides = [table.heaps if table else [] for table in (old, new)]
        unlogged = {heap.name for heaps in sides for heap in heaps if not heap.is_logged}
        old_heaps, new_heaps = ({heap.path: heap for heap in heaps if heap.name not in unlogged} for heaps in sides)
        ranges = {
            path: self._pages.ranges(path, {old_heaps[path].toast, new_heaps[path].toast})
            for path in old_heaps.keys() & new_heaps.keys()
            if self._pages and self._reads_alike(old_heaps[path], new_heaps[path], columns)
        }
        before, after = (
            {heap.name: ranges.get(path) for path, heap in heaps.items() if ranges.get(path) != []}
            for heaps in (old_heaps, new_heaps)
        )
        return before, after

    def _reads_alike(self, old: Heap, new: Heap, columns: dict[str, str]) -> bool:
        """Whether the same page gives the same values. Replacing a column, or renaming a label, rewrites no page."""
        return all(
            (column := old.columns[was]) == new.columns[name]
            and (self._has_same_types or column.type < schema.FIRST_USER_OID)
            for was, name in columns.items()
        )

    def _matched(self, follows_renames: bool) -> Iterator[tuple[Table | None, Table | None]]:
        """A table is the same one if it has the same files, or else the same name."""
        old, new = (dict(side.tables) for side in self._sides)
        by_files = {files: name for name, table in old.items() if follows_renames and (files := self._files(0, table))}
        pairs: dict[str, Table | None] = {}
        for name, table in new.items():
            if was := by_files.get(self._files(1, table)):
                pairs[name] = old.pop(was)
        for name, table in new.items():
            yield pairs.get(name) or old.pop(name, None), table
        yield from ((table, None) for table in old.values())

    def _files(self, side: int, table: Table) -> frozenset[int]:
        inodes = (self._pages.file_of(side, heap.path) for heap in table.heaps if self._pages)
        return frozenset(filter(None, inodes))

    def _columns(self, old: Table, new: Table) -> dict[str, str]:
        """The new name of each column that both have. Two forks may give one number to different columns."""
        is_one_table = self._is_linear and self._files(0, old) & self._files(1, new)
        renamed = {column: name for name, column in new.columns.items() if is_one_table and name not in old.columns}
        found = {name: name if name in new.columns else renamed.get(column) for name, column in old.columns.items()}
        return {was: name for was, name in found.items() if name}
