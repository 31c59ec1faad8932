"""One long transaction that stands in for the database, so that code which reads a workspace sees inside it."""

from contextlib import AbstractAsyncContextManager

from asyncpg.transaction import Transaction

from pgfs.model.dsn import Dsn
from pgfs.store.pg.database import Connection, Database

# It lasts as long as its stream does, and values as text must mean the same on every server.
_SETTINGS = """
    select set_config(name, '0', true) from pg_settings
    where name in ('statement_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout');
    set local datestyle = 'ISO'; set local intervalstyle = 'iso_8601'; set local timezone = 'UTC';
    set local bytea_output = 'hex'; set local extra_float_digits = 3; set local array_nulls = on
"""


class Snapshot(Database):
    """For one task at a time. Closing it without a commit leaves nothing."""

    def __init__(self, dsn: Dsn, read_only: bool) -> None:
        super().__init__(dsn)
        self._read_only = read_only
        self._own: Connection | None = None
        self._transaction: Transaction | None = None

    def transaction(self) -> AbstractAsyncContextManager[Connection]:  # type: ignore[override]
        return self.connection()

    async def commit(self) -> None:
        async with self.connection():
            assert self._transaction
            await self._transaction.commit()

    async def close(self) -> None:
        if self._own:
            self._own.terminate()

    async def _take(self, query: str) -> Connection:
        self._idle.clear()
        self._own = self._own or await super()._take(query)
        return self._own

    async def begin(self) -> None:
        async with self.connection() as connection:
            self._transaction = connection.transaction(isolation="repeatable_read", readonly=self._read_only)
            await self._transaction.start()
            await connection.execute(_SETTINGS)
