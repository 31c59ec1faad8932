"""Connects to a user's development database, and explains its errors."""

from collections.abc import Awaitable, Mapping
from typing import TypeVar

import asyncpg
from asyncpg.cursor import Cursor

from pgfs.errors import PgfsError, UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.model.sql_text import literal
from pgfs.store.pg import hosts
from pgfs.store.pg.database import Connection, Row

T = TypeVar("T")

_PAGE_BYTES, _MOST_ROWS = 1 << 20, 10_000
_CONNECT_SECONDS = 300  # a proxy keeps its client waiting while the server recovers


async def connect(dsn: Dsn, settings: Mapping[str, str]) -> Connection:
    host = Dsn({"connect_timeout": str(_CONNECT_SECONDS)} | dsn.hosts()[0].settings)
    try:
        return await hosts.connect(host, {"jit": "'off'"} | {name: literal(each) for name, each in settings.items()})
    except hosts.Unreachable as error:
        raise UnavailableError(f"Cannot connect to the database: {error.args[0]}.", "pgfs db list") from None


async def close(connection: Connection) -> None:
    connection.terminate()


async def explained(work: Awaitable[T]) -> T:
    try:
        return await work
    except (*hosts.BROKEN, asyncpg.PostgresError) as error:
        hint = getattr(error, "hint", None) or getattr(error, "detail", None) or "pgfs db sql NAME opens psql"
        raise PgfsError(f"The query failed: {hosts.describe(error)}.", hint) from error


class Pages:
    """A query's rows, about a megabyte at a time."""

    def __init__(self, connection: Connection, query: str) -> None:
        self._connection, self._query, self._count = connection, query, 16
        self._cursor: Cursor[Row] | None = None

    async def next(self) -> list[Row]:
        if not self._cursor:
            statement = await explained(self._connection.prepare(self._query))
            self._cursor = await explained(statement.cursor())
        if page := await explained(self._cursor.fetch(self._count)):
            widest = max(len(str(row)) for row in page[:: len(page) // 8 + 1])
            self._count = max(1, min(_PAGE_BYTES // widest, _MOST_ROWS, 8 * self._count))
        return page
