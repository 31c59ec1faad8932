"""Fetches chunks as they are stored."""

from collections.abc import Collection

from pgfs.model.versions import View
from pgfs.store.database import Database


async def fetch(
    database: Database, workspace: int, hashes: Collection[bytes], view: View | None = None
) -> dict[bytes, bytes | None]:
    """Not decoded or verified yet, and None where one is missing. A view that names them tells thinning from damage."""
    rows = await database.fetch(
        "select wanted, (select data from pgfs_data.chunk where workspace = $1 and hash = wanted)"
        " from unnest($2::bytea[]) wanted where $3::int8multirange is null or pgfs_data.readable($1, $3)",
        workspace, list(hashes), view,
    )  # fmt: skip
    return {row[0]: row[1] for row in rows}
