"""pgfs's connection class, and the only code that uses asyncpg's private parts.

tests/libraries/test_asyncpg.py checks each of those. They are needed for two things:

- Speed. asyncpg takes four round trips to look up a type, so the built-in types that queries use are registered here.
- Poolers. PgBouncer in transaction mode lends a server's session for one transaction only. So behind a pooler, each
  transaction brings its own settings, in the same round trip as its first statement, and statements have no names.
"""

import re
import struct
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import asyncpg

from pgfs.errors import PgfsError
from pgfs.model.dsn import Dsn
from pgfs.store.pg import view_codec

if TYPE_CHECKING:
    _Base = asyncpg.Connection[asyncpg.Record]
else:
    _Base = asyncpg.Connection

_INT8MULTIRANGE = 4536
_ARRAYS = {"_bytea": (1001, 17), "_int4": (1007, 23), "_int8": (1016, 20), "_record": (2287, 2249)}
"""The fixed OIDs of each array type and of its elements."""
_DESCRIPTIONS = 200
_BEGINS = re.compile(r"\s*begin\b", re.IGNORECASE)
_OUTLASTS_TRANSACTION = re.compile(r"\s*(set|reset)\b", re.IGNORECASE)
_STANDS_ALONE = re.compile(r"\s*(vacuum|(create|drop) database)\b", re.IGNORECASE)


class Connection(_Base):
    host: Dsn
    is_pooled = False
    server_started: datetime | None = None
    """Set behind a pooler, where only this tells two servers apart."""
    is_unconfirmed = False
    """A commit stopped waiting for its synchronous standby, which PostgreSQL reports as a success."""

    async def set_up(self, host: Dsn, settings: Mapping[str, str]) -> None:
        """`settings` are SQL expressions by name. Without a pooler this takes one round trip."""
        self.host = host
        self._described: dict[str, Any] = {}
        driver: Any = self
        _register_types(self)
        self.add_log_listener(self._note)
        # Or asyncpg would turn jit off for the session, whenever it looks a type up.
        driver._server_caps = driver._server_caps._replace(jit=False)
        values = ", ".join(f"('{name}', {value})" for name, value in settings.items())
        known = f"from (values {values}) s(name, value) where current_setting(name, true) is not null"
        # A pooler makes up the process id that it gives its client.
        direct = f"select set_config(name, value, false) {known} and pg_backend_pid() = {self.get_server_pid()}"
        if await self.execute(direct) != "SELECT 0":
            return
        self._settings = f"select from (select count(set_config(name, value, true)) {known}) done(n) where n < 0"
        self._may_pipeline = driver._stmt_cache_enabled = False
        row = await self.fetchrow(
            "select pg_is_in_recovery(), current_setting('default_transaction_read_only')::boolean,"
            " pg_postmaster_start_time(), current_setting('default_transaction_isolation') = 'read committed'"
        )
        assert row
        self._was_standby, self._was_read_only, self.server_started, self._may_pipeline = row
        self.is_pooled = True

    @property
    def is_standby(self) -> bool:
        """A pooler repeats what its first server reported, so behind one this is as set_up() found it."""
        return bool(self._was_standby) if self.is_pooled else self._reports("in_hot_standby")

    @property
    def is_read_only(self) -> bool:
        by_default = self._was_read_only if self.is_pooled else self._reports("default_transaction_read_only")
        return by_default or self.is_standby

    def knows(self, query: str) -> bool:
        """Whether this connection has prepared the query. The first run costs another round trip, and a plan."""
        return query in self._described

    def extra(self, name: str) -> Any:
        """The get_extra_info() of asyncio's transport, such as its socket."""
        driver: Any = self
        return driver._transport.get_extra_info(name)

    async def execute(self, query: str, *args: object, timeout: float | None = None) -> str:
        if self.is_pooled and not args and not self.is_in_transaction():
            query = self._with_settings(query)
        return await super().execute(query, *args, timeout=timeout)

    def _with_settings(self, query: str) -> str:
        if _OUTLASTS_TRANSACTION.match(query):
            raise PgfsError("That needs a session of its own, which a pooler does not give.", "connect without it")
        if _STANDS_ALONE.match(query):
            return query
        begin, rest = query.partition(";")[::2] if _BEGINS.match(query) else ("", query)
        isolation = "" if "isolation" in begin.lower() else "set transaction isolation level read committed"
        return ";".join(filter(None, (begin, isolation, self._settings, rest)))

    async def _do_execute(self, query: str, executor: Callable[..., Awaitable[Any]], *more: Any, **named: Any) -> Any:
        """asyncpg runs every statement with arguments or results through this."""
        run = super()._do_execute  # type: ignore[misc]
        if not self.is_pooled or self.is_in_transaction() or _STANDS_ALONE.match(query):
            return await run(query, executor, *more, **named)
        if not (self._may_pipeline and self.knows(query)):
            async with self.transaction():
                return await run(query, executor, *more, **named)

        async def after_settings(statement: Any, timeout: float | None) -> Any:
            # Until the statement's Sync, both are one transaction and one round trip.
            driver: Any = self
            driver._transport.write(_unsynced(self._settings))
            sent = driver._protocol.queries_count
            try:
                return await executor(statement, timeout)
            except BaseException:
                if not self.is_closed() and driver._protocol.queries_count == sent:  # an argument was unfit
                    self.terminate()
                raise

        return await run(query, after_settings, *more, **named)

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        describe = super()._get_statement  # type: ignore[misc]
        if self.is_pooled and options.pop("named", False):
            # A cursor binds whatever was parsed last, and the first time that may be a look-up of types.
            await describe(query, timeout, **options)
            return await describe(query, timeout, **options)
        statement = self._described.pop(query, None)
        if not (statement and self.is_pooled):  # without a pooler, asyncpg keeps them
            statement = await describe(query, timeout, **options)
        if len(self._described) >= _DESCRIPTIONS:
            del self._described[next(iter(self._described))]
        self._described[query] = statement
        return statement

    def _reports(self, setting: str) -> bool:
        return getattr(self.get_settings(), setting, "off") == "on"

    def _note(self, _: object, message: asyncpg.PostgresLogMessage) -> None:
        if getattr(message, "server_source_function", None) == "SyncRepWaitForLSN":
            self.is_unconfirmed = True


def _register_types(connection: Any) -> None:
    """set_type_codec() ends in these same calls, but refuses arrays and multiranges, and costs a query."""
    settings = connection.get_settings()
    settings.add_python_codec(
        _INT8MULTIRANGE, "int8multirange", "pg_catalog", [], "scalar", view_codec.encode, view_codec.decode, "binary"
    )
    common = {"ns": "pg_catalog", "elemdelim": b",", "range_subtype": None, "attrtypoids": None, "basetype": None}
    settings.register_data_types(
        [{"name": name, "oid": oid, "elemtype": element, **common} for name, (oid, element) in _ARRAYS.items()]
    )


def _unsynced(query: str) -> bytes:
    """Parse, Bind and Execute, for a query that has neither arguments nor rows."""
    messages = ((b"P", b"\0" + query.encode() + bytes(3)), (b"B", bytes(8)), (b"E", bytes(5)))
    return b"".join(kind + struct.pack(">i", len(body) + 4) + body for kind, body in messages)
