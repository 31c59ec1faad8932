"""Asks an attached database whether anything has changed, on a read-only connection that stays open."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import asyncpg

from pgfs.errors import UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.store.pg import hosts
from pgfs.store.pg.database import Connection, Row

_ANSWER_SECONDS, _YIELDING_SECONDS = 15, 1.5
_FAILURES = (*hosts.BROKEN, asyncpg.PostgresError)
_SETTINGS = {
    "default_transaction_read_only": "'on'", "lock_timeout": "'5s'", "statement_timeout": "'10s'", "jit": "'off'",
    "search_path": "'pg_catalog'",
}  # fmt: skip
# Each commit that wrote moves the snapshot's end or leaves its list. A standby's list is empty, hence its position.
# nextval() needs no transaction id. The statistics would tell databases apart, but they lag.
_MARK = """
    select concat_ws(' ', txid_current_snapshot(), pg_last_wal_replay_lsn(), pg_postmaster_start_time(),
                     (select md5(string_agg(concat(last_value), ',' order by schemaname, sequencename))
                      from pg_sequences))
"""
_FACTS = """
    select current_setting('server_version_num')::integer / 10000, pg_database_size(current_database()),
           case when has_function_privilege('pg_control_system()', 'execute')
                then (pg_control_system()).system_identifier::text end,
           (select json_agg(rolname)::text from pg_roles
            where oid = 10 or oid in (select refobjid from pg_shdepend s join pg_database d on d.oid = s.dbid
                                      where datname = current_database())),
           (select reset_val from pg_settings where name = 'search_path')
"""
# DROP DATABASE, a rename and a use as a template hold this lock while they wait 5 s for other sessions to end.
_IS_IN_THE_WAY = """
    select exists (select from pg_locks l join pg_database d on d.oid = l.objid
                   where l.classid = 'pg_database'::regclass and d.datname = current_database()
                     and l.mode in ('AccessExclusiveLock', 'ShareLock'))
"""


class Facts(NamedTuple):
    postgresql: int
    size: int
    cluster: str | None
    """The server's system identifier."""
    roles: str | None
    """As JSON, the roles that the schema mentions."""
    search_path: str


class Probe:
    def __init__(self, url: Dsn) -> None:
        self.url = url
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._yielding: asyncio.Task[None] | None = None

    async def mark(self) -> str:
        """Equal marks mean that nothing was committed in between, in any database of that server."""
        return str((await self._row(_MARK))[0])

    async def facts(self) -> Facts:
        return Facts(*await self._row(_FACTS))

    async def close(self) -> None:
        if self._yielding:
            self._yielding.cancel()
        if connection := self._connection:
            with suppress(*_FAILURES):
                await connection.close(timeout=1)

    async def _row(self, query: str) -> Row:
        async with self._turn:
            if self._connection and not self._connection.is_closed():
                with suppress(ConnectionError):
                    return await self._ask(self._connection, query, may_be_stale=True)
            try:
                self._connection = await hosts.connect(self.url, _SETTINGS)
            except hosts.Unreachable as error:
                reason, hint = error.args
                hint = "check its URL, and that the server runs" if "PGFS_DSN" in hint else hint
                raise UnavailableError(f"Cannot connect to {self.url.place}: {reason}.", hint) from None
            if self._yielding:
                self._yielding.cancel()
            self._yielding = asyncio.create_task(self._yield_when_in_the_way(self._connection))
            return await self._ask(self._connection, query)

    async def _ask(self, connection: Connection, query: str, may_be_stale: bool = False) -> Row:
        watchdog = asyncio.get_running_loop().call_later(_ANSWER_SECONDS, connection.terminate)
        try:
            return (await connection.fetch(query))[0]
        except _FAILURES as error:
            is_lost = connection.is_closed()
            connection.terminate()
            if may_be_stale and is_lost:
                raise ConnectionError from None
            raise UnavailableError(f"{self.url.place} did not answer: {hosts.describe(error)}.", "try again") from None
        finally:
            watchdog.cancel()

    async def _yield_when_in_the_way(self, connection: Connection) -> None:
        with suppress(UnavailableError):
            while not connection.is_closed():
                await asyncio.sleep(_YIELDING_SECONDS)
                async with self._turn:
                    if (await self._ask(connection, _IS_IN_THE_WAY))[0]:
                        connection.terminate()
