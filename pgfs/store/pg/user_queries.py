"""Runs the query of `pgfs sql`, read-only."""

import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import asyncpg

from pgfs.errors import PgfsError
from pgfs.model.dsn import Dsn
from pgfs.model.refs import Ref
from pgfs.store.pg.database import ENDS_WITH_CLIENT, Connection, Database
from pgfs.store.pg.hosts import describe

_PSQL = "pgfs sql without a query opens psql"
# Python spells these as PostgreSQL does. The server itself spells every other type.
PLAIN_TYPES = frozenset({"text", "varchar", "name", "xml", "int2", "int4", "int8", "bool", "bytea", "json", "jsonb"})


class QueryResult(NamedTuple):
    columns: list[str]
    types: list[str]
    rows: list[tuple[str | int | bool | bytes | None, ...]]


class _AsConfigured(Database):
    """The role's own timeouts and planner settings hold for a user's query."""

    _settings: ClassVar[dict[str, str]] = ENDS_WITH_CLIENT | {"jit": "'off'"}


async def run(dsn: Dsn, query: str, as_json: bool) -> QueryResult:
    """One statement, in the caller's time zone. It is read-only: history is not changed by a typo.

    Columns that are not plain come back as text, or else as JSON.
    """
    database = _AsConfigured(dsn)
    try:
        return await database.repeating(lambda connection: _run(connection, query, as_json))
    except PgfsError as failure:
        error = failure.__cause__
        if isinstance(error, asyncpg.PostgresError) and not (error.sqlstate or "").startswith(("PF", "08", "40")):
            hint = getattr(error, "hint", None) or rf"{_PSQL}, where \dv pgfs.* and \df pgfs.* list what there is"
            raise PgfsError(f"The query failed: {describe(error)}.", hint) from None
        raise
    finally:
        await database.close()


async def _run(connection: Connection, query: str, as_json: bool) -> QueryResult:
    # It is rolled back, so that a setting which the query changes does not stay in a pooler's session.
    await connection.execute("begin read only")
    try:
        here = Ref.here("now")
        await connection.execute("select pgfs_data.use_zone($1, $2)", here.zone, here.offset)
        statement = await connection.prepare(query)
        columns = statement.get_attributes()
        if not columns:
            raise PgfsError("That statement returns no columns.", _PSQL)
        if any(column.type.name not in PLAIN_TYPES for column in columns):
            statement = await connection.prepare(_spelled_by_server(query, columns, as_json))
        types = [column.type.name for column in statement.get_attributes()]
        table = QueryResult([column.name for column in columns], types, [tuple(row) for row in await statement.fetch()])
    except (PgfsError, asyncpg.PostgresError):
        connection.terminate()
        raise
    except asyncpg.InterfaceError as error:
        connection.terminate()
        raise PgfsError(f"The query failed: {describe(error)}.", _PSQL) from None
    await connection.execute("rollback")
    return table


def _spelled_by_server(query: str, columns: Sequence[asyncpg.Attribute], as_json: bool) -> str:
    names = [f"c{number}" for number in range(len(columns))]
    selected = (_spelled(name, column.type.name, as_json) for name, column in zip(names, columns, strict=True))
    inner = re.sub(r";(?:[;\s]|--[^\n']*$)*\Z", "", query, flags=re.MULTILINE)
    return f"select {', '.join(selected)} from ({inner}\n) given({', '.join(names)})"


def _spelled(column: str, kind: str, as_json: bool) -> str:
    if kind in PLAIN_TYPES:
        return column
    if not as_json:
        return f"{column}::text"
    if kind != "timestamptz":
        return f"to_json({column})"
    # In UTC, like every other command's times. One that RFC 3339 cannot spell stays as it is.
    return f"""
        case when {column} >= '0001-01-01Z' and {column} < '10000-01-01Z'
             then to_json((to_json({column} at time zone 'UTC') #>> '{{}}') || 'Z') else to_json({column}) end
    """
