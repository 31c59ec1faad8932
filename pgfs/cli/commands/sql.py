import os

import click
import msgspec

from pgfs.cli import output
from pgfs.cli.options import json_option, open_server, place_options
from pgfs.cli.parsers import Command

_LARGEST_SAFE_NUMBER = 2**53
_VERSIONS = ("version", "via_version", "base", "source")


@click.command(cls=Command)
@click.argument("query", required=False)
@json_option
@place_options
def sql(query: str | None, as_json: bool) -> None:
    """Query history in SQL, or open psql.

    QUERY runs read-only. It sees every workspace that you may read, even with -w. Without QUERY, this opens
    psql. Good views to start from are pgfs.file_history, pgfs.operations and pgfs.savepoints.

    Examples:
        pgfs sql "select actor, count(*) from pgfs.operations group by 1"
    """
    from pgfs.api.reading import sql

    if query is None:
        if as_json:
            raise click.UsageError("--json needs a QUERY.")
        with open_server() as connection:
            arguments, environment = sql.psql(connection)
        os.execve(arguments[0], arguments, environment)
    table = sql.query(open_server(), query, as_json)
    if as_json:
        columns = list(zip(_distinct(table.columns), table.types, strict=True))
        output.json_array(
            {name: _json(value, name, kind) for (name, kind), value in zip(columns, row, strict=True)}
            for row in table.rows
        )
    else:
        output.table(([_text(value) for value in row] for row in table.rows), table.columns)


def _distinct(names: list[str]) -> list[str]:
    return [
        f"{name}_{names[:index].count(name) + 1}" if name in names[:index] else name for index, name in enumerate(names)
    ]


def _json(value: object, name: str, kind: str) -> object:
    """Versions, and integers that a JSON reader would round, become strings."""
    if isinstance(value, str) and kind in ("json", "jsonb"):
        return msgspec.Raw(value)
    if isinstance(value, int) and (abs(value) > _LARGEST_SAFE_NUMBER or (name in _VERSIONS and kind == "int8")):
        return str(value)
    return _text(value) if isinstance(value, bytes) else value


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
