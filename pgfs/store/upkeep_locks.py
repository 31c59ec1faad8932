"""The advisory locks that keep gc and purge apart from each other, and from writers. Each lasts for a transaction."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pgfs.store.pg.database import Connection, Database

CHUNKS = 1885824627
"""Held to remove chunks. Writers hold it in shared mode, through pgfs_data.keep_chunks."""
VERSIONS = 1885824628
"""Held to thin versions. Whoever builds on a version holds it in shared mode, through pgfs_data.hold."""
_UPKEEP = 1885824629


@asynccontextmanager
async def transaction(database: Database, workspace: int) -> AsyncIterator[Connection]:
    """While it lasts, no other gc or purge changes the workspace. Readers and writers do not wait for it."""
    async with database.transaction() as connection:
        await connection.execute("set local idle_in_transaction_session_timeout = '10min'")
        await take(connection, _UPKEEP, workspace)
        yield connection


async def take(connection: Connection, lock: int, workspace: int) -> None:
    await connection.execute("select pg_advisory_xact_lock($1, $2)", lock, workspace)
