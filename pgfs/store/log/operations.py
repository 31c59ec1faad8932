"""Simple look-ups in the log. A query that filters or joins operations calls the `pgfs_data.log_*` functions itself."""

from collections.abc import Collection
from datetime import datetime

from pgfs.store.pg.database import Database

_MOST_SEARCHED = 100_000


async def time_of(database: Database, workspace: int, version: int) -> datetime:
    """The operation must exist."""
    at: datetime = await database.value("select at from pgfs_data.log_at($1, $2)", workspace, version)
    return at


async def times_of(database: Database, workspace: int, versions: Collection[int]) -> dict[int, datetime]:
    """Leaves out the versions whose operations gc has removed."""
    query = "select o.version, o.at from unnest($2::bigint[]) wanted, pgfs_data.log_at($1, wanted) o"
    return {row[0]: row[1] for row in await database.fetch(query, workspace, list(versions))}


async def step_of(database: Database, workspace: int, version: int) -> int | None:
    step: int | None = await database.value("select step from pgfs_data.log_at($1, $2)", workspace, version)
    return step


async def exists(database: Database, workspace: int, version: int) -> bool:
    return bool(await database.value("select true from pgfs_data.log_at($1, $2)", workspace, version))


async def has_committed(database: Database, workspace: int, version: int, at: datetime) -> bool:
    """Whether the database has this version with this time. After a failover, the number may have been reused."""
    return bool(await database.value("select pgfs_data.has_version($1, $2, $3)", workspace, version, at))


async def is_missing(database: Database, workspace: int, version: int, at: datetime) -> bool:
    """The opposite of has_committed(), but always false on a replica, which may only lag."""
    query = "select pg_is_in_recovery() or pgfs_data.has_version($1, $2, $3)"
    return not await database.value(query, workspace, version, at)


async def age_of_log(database: Database, workspace: int) -> float:
    """The seconds since the workspace's first operation."""
    query = "select extract(epoch from now() - at) from pgfs_data.log_forwards($1, 0) limit 1"
    return float(await database.value(query, workspace) or 0)


def last_path(inode: str) -> str:
    """An SQL expression for the last path at which workspace $1 logged a change to an inode, itself given as SQL."""
    return f"(select path from pgfs_data.log_changes_of($1, {inode}) order by version desc limit 1)"


async def complete_path(database: Database, branch: str, start: str, limit: int) -> list[str]:
    """What follows `start`, up to the next slash, in the paths logged on any branch of that branch's workspace."""
    query = f"""
        select distinct substring(substr(path, length($2) + 1) from '^[^/]*/?') from (
            select path from (select workspace, path from pgfs_data.operation where path || '' ^@ $2 offset 0) o
            where workspace = (select workspace from pgfs_data.find_branch($1)) and path <> '/' limit {_MOST_SEARCHED}
        ) searched order by 1 limit $3
    """
    return [row[0] for row in await database.fetch(query, branch, start, limit)]
