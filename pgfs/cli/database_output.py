"""Prints the changes of a database."""

import msgspec

from pgfs.cli import output
from pgfs.model.database_changes import DatabaseDiff, RowChange

_COLOURS = {"added": "green", "deleted": "red"}


def print_diff(found: DatabaseDiff) -> None:
    for change in found.schema:
        output.line(output.styled(output.safe(found.describe(change)), _COLOURS.get(change.change)))
    if found.schema and found.tables:
        output.line()
    if found.tables:
        rows = (
            (found.label(t.database, t.table), *(f"{n:,}" for n in (t.added, t.changed, t.deleted)))
            for t in found.tables
        )
        output.table(rows, ("TABLE", "ADDED", "CHANGED", "DELETED"))
    if found.error:
        output.say(f"Not compared: {found.error}")


class DiffPrinter:
    """Prints rows as they are found, so they come before the counts."""

    def __init__(self, name: str, with_rows: bool, as_json: bool) -> None:
        self._name, self._with_rows, self._as_json, self._has_begun = name, with_rows, as_json, False

    def row(self, row: RowChange) -> None:
        if self._as_json:
            output.write((b",\n" if self._has_begun else b'{"rows": [\n') + msgspec.json.encode(row))
        else:
            output.line(output.styled(output.safe(row.describe(self._name)), _COLOURS.get(row.change)))
        self._has_begun = True

    def end(self, found: DatabaseDiff) -> None:
        if self._as_json and self._with_rows:
            output.line(("\n" if self._has_begun else '{"rows": [') + "], " + msgspec.json.encode(found).decode()[1:])
        elif self._as_json:
            output.json(found)
        elif found.is_empty:
            output.note(f"Database {found.name} has the same schema and rows at both refs.")
        else:
            if self._has_begun:
                output.line()
            print_diff(found)


def print_summaries(found: list[DatabaseDiff], remark: str = "") -> None:
    for each in found:
        output.line(output.styled(output.safe(f"Database {each.name}{remark}"), bold=True))
        print_diff(each)
