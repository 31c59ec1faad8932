"""Prints the result of a query."""

import re
from collections.abc import Collection, Sequence

import msgspec

from pgfs.cli import output

_LARGEST_SAFE_NUMBER = 2**53
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def print_rows(
    columns: list[str],
    types: list[str],
    rows: Sequence[Sequence[object]],
    as_json: bool,
    versions: Collection[str] = (),
) -> None:
    """`versions` names the columns that hold versions."""
    if as_json:
        named = list(zip(_distinct(columns), types, strict=True))
        output.json_array(
            {name: _json(value, kind, name in versions) for (name, kind), value in zip(named, row, strict=True)}
            for row in rows
        )
    else:
        output.table(([_text(value) for value in row] for row in rows), columns)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _distinct(names: list[str]) -> list[str]:
    return [
        f"{name}_{names[:index].count(name) + 1}" if name in names[:index] else name for index, name in enumerate(names)
    ]


def _json(value: object, kind: str, is_version: bool) -> object:
    """Versions, and integers that a JSON reader would round, become strings."""
    if isinstance(value, str) and (kind in ("json", "jsonb") or (kind == "numeric" and _NUMBER.fullmatch(value))):
        return msgspec.Raw(value)
    if isinstance(value, int) and (abs(value) > _LARGEST_SAFE_NUMBER or (is_version and kind == "int8")):
        return str(value)
    if isinstance(value, float) and not _NUMBER.match(str(value)):
        return str(value)
    return _text(value) if isinstance(value, bytes) else value
