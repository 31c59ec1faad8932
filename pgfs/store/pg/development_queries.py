"""Runs the query of `pgfs db sql`: one statement, or several in one transaction."""

import io
import re
from collections.abc import Callable

from pgfs.errors import UsageError
from pgfs.model.database_changes import DatabaseRows
from pgfs.store.pg.database import Connection
from pgfs.store.pg.user_queries import PLAIN_TYPES

_QUOTED_OR_COMMENT = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?\*/)|\b[Ee]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|(?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?\2""",
    re.DOTALL,
)
_MAY_GIVE_ROWS = re.compile(r"[\s(]*(select|with|table|values|show|explain|insert|update|delete|merge)\b", re.I)
_STREAMS = re.compile(r"(^|;)\s*copy\b[^;]*\b(stdin|stdout)\b", re.I)
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_READERS: dict[str, Callable[[str], str | int | float | bool | bytes]] = {
    "int2": int, "int4": int, "int8": int, "float4": float, "float8": float, "bool": "t".__eq__,
    "bytea": lambda text: bytes.fromhex(text[2:]) if text.startswith("\\x") else text,
}  # fmt: skip


async def run(connection: Connection, query: str) -> DatabaseRows:
    bare = _QUOTED_OR_COMMENT.sub(lambda found: (" " if found["comment"] else "?") * len(found[0]), query)
    if not (bare := bare.rstrip("; \t\r\n")).strip():
        raise UsageError("The query is empty.", "leave it out to open psql")
    if _STREAMS.search(bare):
        raise UsageError("COPY with STDIN or STDOUT needs psql.", "leave out the query, and pipe it into this command")
    last = bare.rfind(";") + 1
    if not _MAY_GIVE_ROWS.match(bare, last):
        return DatabaseRows([], [], [], await connection.execute(query))
    if last:
        await connection.execute(f"begin; {query[:last]}")
    result = await _rows(connection, query[last : len(bare)])
    if last:
        await connection.execute("commit")
    return result


async def _rows(connection: Connection, query: str) -> DatabaseRows:
    statement = await connection.prepare(query)
    columns = statement.get_attributes()
    names, types = [column.name for column in columns], [column.type.name for column in columns]
    if PLAIN_TYPES.issuperset(types):
        return DatabaseRows(
            names, types, [tuple(row) for row in await statement.fetch()], statement.get_statusmsg() or ""
        )
    # COPY lets the server spell the other types, and unlike a subquery it takes a statement that writes.
    status = await connection.copy_from_query(query, output=(copied := io.BytesIO()))
    readers = [_READERS.get(kind, str) for kind in types]
    rows = [
        tuple(
            None if text == "\\N" else read(_unescaped(text))
            for read, text in zip(readers, line.split("\t"), strict=True)
        )
        for line in copied.getvalue().decode().split("\n")[:-1]
    ]
    return DatabaseRows(names, types, rows, status)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), text)
