"""Brings a database's schema up to this program's, on first use."""

from pathlib import Path

import asyncpg

from pgfs.errors import PgfsError, RefusedError, UnavailableError
from pgfs.model.limits import OLDEST_SERVER
from pgfs.store.pg.database import Connection, Database

_LOCK = 0x7067_6673_0000_0001


def available() -> list[Path]:
    """A wheel carries schema/ inside the package, and a checkout beside it."""
    package = Path(__file__).parents[2]
    directory = package / "schema" if (package / "schema").is_dir() else package.parent / "schema"
    return sorted(directory.glob("[0-9][0-9][0-9][0-9]_*.sql"))


async def migrate(database: Database) -> None:
    if not await pending(database):
        return
    async with database.transaction() as connection:
        await connection.execute("select pg_advisory_xact_lock($1)", _LOCK)
        missing = await _pending(connection)
        try:
            if len(missing) == len(available()):
                await connection.execute(
                    "create schema pgfs_data;"
                    "create table pgfs_data.migration (name text primary key, applied_at timestamptz not null)"
                )
            for migration in missing:
                await connection.execute(migration.read_text(encoding="utf-8"))
                await connection.execute("insert into pgfs_data.migration values ($1, now())", migration.stem)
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
