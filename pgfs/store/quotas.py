"""A workspace's stored bytes, and its quota."""

from pgfs.errors import QuotaError
from pgfs.model.branches import Branch
from pgfs.model.disk_usage import Quota
from pgfs.store.pg.database import Database
from pgfs.util import sizes


async def stored_bytes(database: Database, workspace: int) -> int:
    """Reads each of the workspace's rows, but no chunk's data."""
    return int(await database.value("select pgfs_data.stored_bytes($1)", workspace))


async def limit(database: Database, workspace: int) -> int | None:
    found: int | None = await database.value("select quota from pgfs_data.workspace where id = $1", workspace)
    return found


async def set_limit(database: Database, workspace: int, size: int | None) -> bool:
    """False if the workspace is gone, or this role may not change it."""
    query = "update pgfs_data.workspace set quota = $2 where id = $1 returning true"
    return bool(await database.value(query, workspace, size))


async def in_force(database: Database, workspace: int) -> Quota | None:
    """None if the workspace has no quota. Then its size, which is slow to measure, is not measured."""
    size = await limit(database, workspace)
    return Quota.of(size, await stored_bytes(database, workspace)) if size else None


async def require_room(database: Database, branch: Branch, action: str) -> Quota | None:
    if (found := await in_force(database, branch.workspace_id)) and found.limit and found.reached:
        raise QuotaError(
            f"{branch.workspace} stores {sizes.spell(found.stored)} and its quota is"
            f" {sizes.spell(found.limit)}, so {action} was refused.",
            "pgfs du shows what takes the space, pgfs gc frees some, and pgfs quota SIZE allows more",
        )
    return found
