"""Brings a database's schema up to this program's, on first use."""

import asyncio
import logging
from pathlib import Path

import asyncpg

from pgfs.errors import PgfsError, RefusedError, UnavailableError
from pgfs.model.limits import OLDEST_SERVER
from pgfs.store.pg.database import Connection, Database

log = logging.getLogger(__name__)

_LOCK = 0x7067_6673_0000_0001
_LOCK_SECONDS = 2  # longer than deadlock_timeout, after which autovacuum gives way
_BYTES_TO_UPGRADE = 8 << 20
"""For the catalog and its write-ahead log. No migration so far rewrites history."""
_BYTES_TO_REWRITE_STEPS = "select 2 * pg_total_relation_size('pgfs_data.step')"
"""Giving each step its task copies its row, in the table and in the write-ahead log."""


def available() -> list[Path]:
    """A wheel carries schema/ inside the package, and a checkout beside it."""
    package = Path(__file__).parents[2]
    directory = package / "schema" if (package / "schema").is_dir() else package.parent / "schema"
    return sorted(directory.glob("[0-9][0-9][0-9][0-9]_*.sql"))


async def migrate(database: Database) -> None:
    """One transaction applies all that is missing, so a migration that is killed has changed nothing."""
    if not (missing := await pending(database)):
        return
    if database.disk and len(missing) < len(available()):
        needed = _BYTES_TO_UPGRADE + await database.value(_BYTES_TO_REWRITE_STEPS)
        database.disk.require_spare(needed, "upgrading the database")
    while True:
        async with database.transaction() as connection:
            await connection.execute("select pg_advisory_xact_lock($1)", _LOCK)
            # Everyone else queues behind a lock that is waited for, so let them through now and then.
            await connection.execute(f"set local lock_timeout = '{_LOCK_SECONDS}s'; savepoint start")
            try:
                await _apply(connection, await _pending(connection))
                return
            except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                await connection.execute("rollback to savepoint start")
        log.warning("The upgrade is waiting for other sessions to end their queries.")
        await asyncio.sleep(_LOCK_SECONDS)


async def _apply(connection: Connection, missing: list[Path]) -> None:
    is_new = len(missing) == len(available())
    try:
        if is_new:
            await connection.execute(
                "create schema pgfs_data;"
                "create table pgfs_data.migration (name text primary key, applied_at timestamptz not null)"
            )
        for number, migration in enumerate(missing, 1):
            await connection.execute(migration.read_text(encoding="utf-8"))
            await connection.execute("insert into pgfs_data.migration values ($1, now())", migration.stem)
            if not is_new:
                log.warning("Upgrading the database: %d of %d steps done.", number, len(missing))
    except asyncpg.InsufficientPrivilegeError as error:
        raise PgfsError(
            f"This role cannot set up pgfs's schemas: {error.message}.",
            "connect as the database's owner, or have the owner run GRANT CREATE ON DATABASE for this role",
        ) from None


async def require_reachable(database: Database, count: int) -> None:
    """For a running mount: raises unless the database has so many migrations, or this role can apply the rest."""
    if not await database.value(
        "select (select count(*) from pgfs_data.migration) >= $1"
        " or pg_has_role(nspowner, 'usage') and not pg_is_in_recovery() from pg_namespace where nspname = 'pgfs_data'",
        count,
    ):
        raise UnavailableError(
            "The mount goes on with the old pgfs, since this connection cannot make the new one's migration.",
            "run any command of the new pgfs as the database's owner, on the primary",
        )


async def pending(database: Database) -> list[Path]:
    """Changes nothing. Refuses a database that this program cannot use."""
    async with database.connection() as connection:
        return await _pending(connection)


async def _pending(connection: Connection) -> list[Path]:
    major, encoding = connection.get_server_version().major, connection.get_settings().server_encoding
    if major < OLDEST_SERVER:
        raise PgfsError(f"The server is PostgreSQL {major}.", f"use PostgreSQL {OLDEST_SERVER} or later")
    if encoding != "UTF8":
        raise PgfsError(f"The database's encoding is {encoding}, not UTF8.", "createdb -E UTF8 -T template0 pgfs")
    known = available()
    # Asked of the catalog itself: to_regclass may answer from a cache that predates the lock.
    if not await connection.fetchval("select true from pg_namespace where nspname = 'pgfs_data'"):
        return known
    try:
        applied = {row[0] for row in await connection.fetch("select name from pgfs_data.migration")}
    except asyncpg.InsufficientPrivilegeError:
        raise RefusedError(
            "This role has no token for any workspace in the database.",
            "ask the database's owner for one: pgfs token create --read --role ROLE",
        ) from None
    if unknown := applied - {migration.stem for migration in known}:
        name = await connection.fetchval("select current_database()")
        raise PgfsError(
            f'Database "{name}" has migration {max(unknown)}, so a newer pgfs has used it;'
            f" this one ends at {known[-1].stem}.",
            "upgrade pgfs",
        )
    return [migration for migration in known if migration.stem not in applied]
