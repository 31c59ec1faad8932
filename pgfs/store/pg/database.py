"""A small pool of connections to PostgreSQL. It turns each failure into a PgfsError with a cause and a hint."""

import asyncio
import math
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import asyncpg

from pgfs.errors import DamageError, NoRoomError, PgfsError, RefusedError, ThinnedError, UnavailableError
from pgfs.model.dsn import Dsn
from pgfs.store.pg.asyncpg_internals import Connection as Connection
from pgfs.store.pg.hosts import BROKEN, Hosts, describe
from pgfs.store.private_server import checkpoint_pacing
from pgfs.store.private_server.disk_space import HomeDisk

if TYPE_CHECKING:
    from pgfs.store.content.ciphers import Cipher
    from pgfs.store.content.keys import Key

Row: TypeAlias = asyncpg.Record
T = TypeVar("T")

_REF_IS_AHEAD, _TREE_IS_AHEAD, _TREE_IS_MISSING = "PF010", "PF011", "PF012"
REFUSALS = {"PF001": PgfsError, "PF002": ThinnedError, "PF003": RefusedError, _REF_IS_AHEAD: PgfsError}
_VERDICTS = REFUSALS | {_TREE_IS_AHEAD: UnavailableError, _TREE_IS_MISSING: DamageError}
_DISK_FULL, _READ_ONLY, _WAS_IDLE = "53100", "25006", "57P05"
_CONFLICTS = ("40001", "40P01")
# SQLSTATE classes: connection, deadlock, resources, shutdown, system; and the timeout below.
_PASSING_STATES = ("08", "40", "53", "57", "58", "25P03")
# A server that is not told of a broken connection would hold the transaction's locks for hours.
_BEGIN = "begin isolation level read committed; set local idle_in_transaction_session_timeout = '10s'"
ENDS_WITH_CLIENT = {
    "client_connection_check_interval": "case when version() like '%linux%' then '2s' else '0' end",
}
"""Or a query would run on after its client has died or given up. Not all systems have this setting."""
_SETTINGS = ENDS_WITH_CLIENT | {
    "jit": "'off'",
    "enable_seqscan": "'off'",  # plans made while a table was still tiny must not scan it once it has grown
    "default_transaction_isolation": "'read committed'",
    # fsync rests on this. Anything weaker does not wait for the disk, or for a synchronous standby's.
    "synchronous_commit": "coalesce(substring(current_setting('synchronous_commit') from 'remote_apply'), 'on')",
    # A role's timeouts are meant for other work than gc or a backup. pgfs bounds its own waits.
    "statement_timeout": "'0'",
    "lock_timeout": "'0'",
    "transaction_timeout": "'0'",
    "idle_in_transaction_session_timeout": "'0'",
    "idle_session_timeout": "'0'",
}
# PostgreSQL never ends a wait for the standby because its client has gone. The lock keeps that to one session.
_SETTLE = """
    do $$ begin
        if current_setting('synchronous_standby_names') <> '' then
            perform pg_advisory_xact_lock(1885824629, 0);
            perform pg_logical_emit_message(true, 'pgfs', '');
        end if;
    exception when insufficient_privilege then
        null;
    end $$
"""
_UNCONFIRMED = "a commit stopped waiting for the synchronous standby"
_IDLE_SECONDS = 30
_TRUSTED_SECONDS, _PING_SECONDS = 5, 2
_SUSPICIOUS_SECONDS = 2
_HURRIED_SECONDS = 10  # with such a timeout, a signal of life or a probe cannot wait for a checkpoint
_REPLAY_SECONDS, _LEAST_ATTEMPTS = 5, 3


class Database:
    """A few connections, opened as they are needed.

    asyncpg's pool is not used: after a timeout it waits for the server to confirm the cancellation,
    which a stalled server never does. Here a connection in doubt is simply dropped.
    """

    _settings: ClassVar[dict[str, str]] = _SETTINGS

    def __init__(self, dsn: Dsn, timeout: float | None = None, size: int = 4, plans_once: bool = False) -> None:
        """`plans_once` is for a mount, whose queries go by keys and take longer to plan than to run."""
        self._hosts = Hosts(dsn, self._settings | ({"plan_cache_mode": "'force_generic_plan'"} if plans_once else {}))
        self.dsn = dsn
        self.disk = HomeDisk() if dsn.private else None
        """The server's disk, which is known only for the private server."""
        self._timeout = timeout
        self._idle: list[tuple[Connection, float]] = []
        """Each with the time of its last use, the latest last."""
        self._sweeping: asyncio.TimerHandle | None = None
        self._doubts = self._settled = self._in_use = 0
        self._slots = asyncio.Semaphore(size)
        self.key: Key | None = None
        self.ciphers: dict[int, Cipher] = {}
        """By workspace. Both belong to store/content/keyring.py, and never reach the server."""

    @asynccontextmanager
    async def connection(self, is_for_commits: bool = True, query: str = "") -> AsyncIterator[Connection]:
        """If a connection that may have committed is lost, later work first waits for the synchronous standby."""
        async with self._slots:
            connection = await self._take(query)
            self._in_use += 1
            # Aborting, unlike cancelling, also ends a transaction's attempt to roll back.
            loop = asyncio.get_running_loop()
            watchdog = loop.call_later(self._timeout, connection.terminate) if self._timeout else None
            lookout = loop.create_task(self._look_out(connection)) if self._hosts.may_fail_over else None
            try:
                if self._settled < self._doubts and not connection.is_read_only:
                    await self._settle(connection)
                if (self._timeout or math.inf) > _HURRIED_SECONDS:
                    await checkpoint_pacing.pace(connection, self.disk)
                yield connection
                if connection.is_unconfirmed:
                    raise ConnectionError(_UNCONFIRMED)
            except BaseException as error:
                # Where it takes no writes, the next connection may find the server that does.
                if not isinstance(error, PgfsError | asyncpg.PostgresError) or _state(error) == _READ_ONLY:
                    connection.terminate()
                if watchdog and loop.time() >= watchdog.when():
                    raise self._translate(TimeoutError()) from None
                if not isinstance(error, (*BROKEN, asyncpg.PostgresError)):
                    raise
                if connection.is_closed():
                    self._drop_idle(_now())  # they have probably gone the same way
                if lookout and lookout.done():
                    raise self._translate(ConnectionError("another server has become the primary")) from None
                raise self._translate(error) from error
            finally:
                if watchdog:
                    watchdog.cancel()
                if lookout:
                    lookout.cancel()
                if connection.is_unconfirmed:
                    connection.terminate()
                self._doubts += is_for_commits and connection.is_closed()
                self._in_use -= 1
                self._idle.append((connection, _now()))
                self._sweeping = self._sweeping or loop.call_later(_IDLE_SECONDS, self._sweep)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.connection() as connection:
            await connection.execute(_BEGIN)
            try:
                yield connection
            except (PgfsError, asyncpg.PostgresError):
                if not connection.is_closed():
                    await connection.execute("rollback")
                raise
            await connection.execute("commit")

    async def fetch(self, query: str, *arguments: object) -> list[Row]:
        return await self.repeating(lambda connection: connection.fetch(query, *arguments), query)

    async def repeating(self, work: Callable[[Connection], Awaitable[T]], query: str = "") -> T:
        """Tries again for a few seconds where the work cannot have had an effect: chiefly, on a standby."""
        deadline, attempts, pause = None, 0, 0.01
        while True:
            is_alone = is_standby = False
            try:
                async with self.connection(is_for_commits=False, query=query) as connection:
                    is_alone, is_standby = not connection.is_in_transaction(), connection.is_standby
                    return await work(connection)
            except PgfsError as error:
                state = _state(error.__cause__)
                is_passing = state == _REF_IS_AHEAD or (isinstance(error, UnavailableError) and state != _READ_ONLY)
                deadline, attempts = deadline or _now() + _REPLAY_SECONDS, attempts + 1
                is_over = _now() > deadline and attempts >= _LEAST_ATTEMPTS
                if is_over or not (is_alone and (state == _WAS_IDLE or (is_standby and is_passing))):
                    raise
            await asyncio.sleep(pause := min(pause * 2, 0.25))

    async def row(self, query: str, *arguments: object) -> Row | None:
        rows = await self.fetch(query, *arguments)
        return rows[0] if rows else None

    async def value(self, query: str, *arguments: object) -> Any:
        row = await self.row(query, *arguments)
        return row[0] if row else None

    async def vacuum(self, table: str, options: str) -> None:
        statement = f"vacuum ({options}) pgfs_data.{table}"
        if not self.disk:
            await self.fetch(statement)
            return
        async with self.connection() as worker, self.connection() as watcher:
            await checkpoint_pacing.vacuum(worker, watcher, self.disk, statement)

    def is_ready(self) -> bool:
        """Whether it has an open connection, and none that is in use."""
        return not self._in_use and any(not connection.is_closed() for connection, _ in list(self._idle))

    async def connect_ahead(self) -> None:
        """Opens a connection beside those in use, for a query to come. That query reports any failure."""
        with suppress(PgfsError):
            async with self.connection(is_for_commits=False):
                pass

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
            self._sweeping = None
        while self._idle:
            connection, _ = self._idle.pop()
            try:
                await connection.close(timeout=1)
            except (*BROKEN, asyncpg.PostgresError):
                connection.terminate()

    async def _take(self, query: str) -> Connection:
        """Prefers a recently used connection that has prepared the query. Else the last used, so spare ones expire."""
        for index, (connection, used) in reversed(list(enumerate(self._idle))):
            if connection.knows(query) and _now() - used < _TRUSTED_SECONDS and not connection.is_closed():
                return self._idle.pop(index)[0]
        while self._idle:
            connection, used = self._idle.pop()
            if connection.is_closed():
                continue
            if _now() - used < _TRUSTED_SECONDS or await _answers(connection):
                return connection
            self._drop_idle(used)
        try:
            return await self._hosts.connect()
        except UnavailableError:
            # A new session writes files, and others may have taken the room that was just made for it.
            if not (self.disk and self.disk.free() < checkpoint_pacing.TIGHT):
                raise
        return await self._hosts.connect()

    async def _settle(self, connection: Connection) -> None:
        """A commit whose wait for a synchronous standby was cut short is visible, though a failover would lose it.

        So before anyone asks what became of a commit, wait until the standby has a later one.
        """
        doubts = self._doubts
        await connection.execute(_SETTLE)
        if connection.is_unconfirmed:
            raise ConnectionError(_UNCONFIRMED)
        self._settled = max(self._settled, doubts)

    async def _look_out(self, connection: Connection) -> None:
        await asyncio.sleep(_SUSPICIOUS_SECONDS)
        await self._hosts.until_replaced(connection)
        connection.terminate()

    def _sweep(self) -> None:
        self._drop_idle(_now() - _IDLE_SECONDS)
        self._sweeping = None
        if self._idle:
            delay = max(self._idle[0][1] + _IDLE_SECONDS - _now(), 1)
            self._sweeping = asyncio.get_running_loop().call_later(delay, self._sweep)

    def _drop_idle(self, used_by: float) -> None:
        while self._idle and self._idle[0][1] <= used_by:
            connection, _ = self._idle.pop(0)
            if not (connection.is_closed() or connection.is_in_transaction()):  # a Snapshot keeps its own
                connection.terminate()

    def _translate(self, error: BaseException) -> PgfsError:
        state = _state(error)
        if state in _VERDICTS:
            return _VERDICTS[state](error.args[0], getattr(error, "hint", ""))
        if state == _READ_ONLY:
            return UnavailableError(
                f"The server takes no writes: {describe(error)}.", "if it is a standby, name the primary in the DSN"
            )
        if state and not state.startswith(_PASSING_STATES):
            return PgfsError(f"PostgreSQL refused a request: {describe(error)}.", "pgfs doctor")
        if self.disk and (state == _DISK_FULL or not state) and self.disk.is_full():
            if self.disk.make_room():
                return UnavailableError("The disk was full, and pgfs has made room since.", "run the command again")
            full = self.disk.full_error("the private server cannot go on")
            return full if state else UnavailableError(full.cause, full.hint)  # it may have committed
        if state == _DISK_FULL:
            return NoRoomError(f"The database's disk is full: {describe(error)}.", "free some space on it")
        hint = "try again; on a standby, turn hot_standby_feedback on" if state in _CONFLICTS else "pgfs doctor"
        return UnavailableError(f"The database failed: {describe(error)}.", hint)


async def _answers(connection: Connection) -> bool:
    """A proxy may drop an idle connection and tell nobody, and a statement that was sent cannot be sent again."""
    if connection.extra("socket").family == socket.AF_UNIX:
        return True
    watchdog = asyncio.get_running_loop().call_later(_PING_SECONDS, connection.terminate)
    try:
        await connection.execute("select")
    except BaseException as error:
        connection.terminate()
        if not isinstance(error, (*BROKEN, asyncpg.PostgresError)):
            raise
    finally:
        watchdog.cancel()
    return not connection.is_closed()


def _state(error: BaseException | None) -> str | None:
    """asyncpg reports a server's last words as the cause of a lost connection."""
    if isinstance(error, asyncpg.ConnectionDoesNotExistError) and _state(error.__cause__) == _WAS_IDLE:
        return _WAS_IDLE
    return getattr(error, "sqlstate", None)


def is_about_values(error: PgfsError) -> bool:
    """Whether the server refused what a statement carried: its types, its constraints, or its size."""
    return (_state(error.__cause__) or "").startswith(("21", "22", "23", "54"))


def is_unknown_name(error: PgfsError) -> bool:
    """Whether one of pgfs's SQL functions refused a name or a ref that it was given."""
    return _state(error.__cause__) == "PF001"


def is_about_corruption(error: PgfsError) -> bool:
    """Whether the server found its own files damaged."""
    return _state(error.__cause__) == "XX001"


def is_from_server(error: PgfsError) -> bool:
    """Whether the server refused a statement for a reason of its own, and not by one of pgfs's checks."""
    state = _state(error.__cause__)
    return bool(state) and state not in _VERDICTS and not isinstance(error, UnavailableError)


def _now() -> float:
    """A monotonic clock that also counts the time in which the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


async def persist(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats an idempotent attempt until the database is there. The caller sets the bound."""
    pause = 0.02
    while True:
        try:
            return await attempt()
        except UnavailableError:
            await asyncio.sleep(pause)
            pause = min(pause * 2, 1)
