"""A user's own SQL."""

from typing import Any, NamedTuple

import asyncpg

from pgfs.errors import PgfsError, UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.model.refs import Ref
from pgfs.store.database import REFUSAL, connect, describe


class Table(NamedTuple):
    columns: list[str]
    types: list[str]
    rows: list[tuple[Any, ...]]


async def run(dsn: Dsn, query: str) -> Table:
    """One statement, in the caller's time zone. It is read-only: history is not changed by a typo."""
    connection = await connect(dsn)
    try:
        async with connection.transaction(readonly=True):
            here = Ref.here("now")
            await connection.execute("select pgfs_data.use_zone($1, $2)", here.zone, here.offset)
            await connection.execute("set local jit = off")
            statement = await connection.prepare(query)
            columns = statement.get_attributes()
            rows = [tuple(row) for row in await statement.fetch()]
            return Table([column.name for column in columns], [column.type.name for column in columns], rows)
    except asyncpg.PostgresError as error:
        hint = getattr(error, "hint", None)
        if error.sqlstate == REFUSAL:
            raise PgfsError(error.args[0], hint or "") from None
        hint = hint or r"`pgfs sql` without a query opens psql, where \dv pgfs.* and \df pgfs.* list what there is"
        raise PgfsError(f"The query failed: {describe(error)}.", hint) from None
    except (asyncpg.InterfaceError, ValueError, OverflowError) as error:
        raise PgfsError(f"The query failed: {describe(error)}.", "`pgfs sql` without a query opens psql") from None
    except OSError as error:
        raise UnavailableError(f"The database failed: {describe(error)}.", "pgfs doctor") from None
    finally:
        connection.terminate()
