"""Finds who has changed which database in a range of versions. A server's housekeeping does not count."""

from collections.abc import Collection

from pgfs.model import databases
from pgfs.model.limits import DATABASES, LAYER_DIRECTORY
from pgfs.model.versions import View
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees


async def among(
    database: Database, workspace: int, versions: View, steps: Collection[int] | None = None
) -> dict[str, set[str | None]]:
    """The actors, by the database's name."""
    rows = await database.fetch(
        "select distinct split_part(substr(o.path, length($3) + 1), '/', 1), o.actor from pgfs_data.log_in($1, $2) o"
        " where starts_with(o.path, $3) and o.actor is distinct from $4 and o.kind not in ('close', 'flush')"
        " and ($5::bigint[] is null or o.step = any($5))",
        workspace, versions, f"{DATABASES}/", databases.SERVER_ACTOR, None if steps is None else list(steps),
    )  # fmt: skip
    found: dict[str, set[str | None]] = {}
    for name, actor in rows:
        found.setdefault(name, set()).add(actor)
    return found


async def visited(database: Database, workspace: int, steps: Collection[int]) -> set[str]:
    """The databases that these steps connected to. The server may have written their commits for them."""
    rows = await database.fetch(
        "select distinct split_part(substr(path, length($3) + 1), '/', 1)"
        " from pgfs_data.step_read r, pgfs_data.split_reads(r.paths) path"
        " where r.workspace = $1 and r.step = any($2) and starts_with(path, $3)",
        workspace, list(steps), f"{DATABASES}/",
    )  # fmt: skip
    return {row[0] for row in rows}


async def are_possible(database: Database, workspace: int) -> bool:
    """False if no tree of the workspace has ever had a database."""
    return await Trees(database, workspace).has_had(LAYER_DIRECTORY, DATABASES.rpartition("/")[2].encode())
