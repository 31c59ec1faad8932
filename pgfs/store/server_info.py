"""Questions about the PostgreSQL server itself."""

from pgfs.store.pg.database import Database


async def ping(database: Database) -> None:
    """Raises unless the server answers."""
    await database.value("select 1")


async def database_name(database: Database) -> str:
    return str(await database.value("select current_database()"))


async def is_standby(database: Database) -> bool:
    return bool(await database.value("select pg_is_in_recovery()"))
