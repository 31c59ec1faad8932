import math
import os
from collections.abc import Mapping
from datetime import datetime

import click
import msgspec

from pgfs.cli import output
from pgfs.cli.options import json_option, open_server, place_options

_LARGEST_SAFE_NUMBER = 2**53


@click.command()
@click.argument("query", required=False)
@json_option
@place_options
def sql(query: str | None, as_json: bool) -> None:
    """Query history in SQL; without a QUERY, open psql.

    A QUERY runs read-only. Start from pgfs.file_history, pgfs.operations and pgfs.savepoints.
    """
    from pgfs.api import sql

    if query is None:
        if as_json:
            raise click.UsageError("--json needs a QUERY.")
        with open_server() as connection:
            arguments, environment = sql.psql(connection)
        os.execve(arguments[0], arguments, environment)
    table = sql.query(open_server(), query)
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


def _json(value: object, name: str = "", kind: str = "") -> object:
    """Versions, and numbers that a JSON reader would round, become strings. Bytes are spelled as psql does."""
    if isinstance(value, str) and kind in ("json", "jsonb"):
        return msgspec.json.decode(value)
    if isinstance(value, int) and (abs(value) > _LARGEST_SAFE_NUMBER or (name, kind) == ("version", "int8")):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float | datetime):
        return value
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _json(item, key) for key, item in value.items()}
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, datetime) and value.tzinfo:
        return output.moment(value, precise=True)
    if isinstance(value, list):
        return "{" + ",".join(map(_text, value)) + "}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
