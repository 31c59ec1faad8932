"""Prints the changes of a database."""

import msgspec

from pgfs.cli import confirmation, output
from pgfs.model.database_changes import DatabaseDiff, DatabaseRestore, RowChange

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


def print_preview(found: DatabaseDiff) -> None:
    print_diff(found)
    if found.is_empty:
        output.say("The schema and the rows are the same. Sequences, grants and unlogged tables are not compared.")


def restored_part(restore: DatabaseRestore) -> str:
    whole = f"database {restore.name}{f' ({restore.address})' if restore.address else ''}"
    return f"{', '.join(restore.tables)} in {whole}" if restore.tables else whole


def confirm_restore(ref: str, yes: bool, as_json: bool, planned: DatabaseRestore) -> bool:
    """Shows what would change in an attached database, and raises unless the user agrees."""
    assert planned.diff
    if not as_json:
        print_preview(planned.diff)
    elif not yes:
        output.note(planned.diff.summary)
    if not yes:
        output.flush()
        question = f"Restore {restored_part(planned)} from {ref}?"
        confirmation.ask("Writing to an attached database", question, "Nothing was restored.")
    return True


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
