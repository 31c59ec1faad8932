"""Fetches chunks as they are stored, from their rows or from their packs, and tells which are there."""

from collections.abc import Collection

from pgfs.model.versions import View
from pgfs.store.content import ciphers
from pgfs.store.objects import packs
from pgfs.store.objects.packs import PackedChunk
from pgfs.store.pg.database import Connection, Database


async def fetch(
    source: Database | Connection, workspace: int, hashes: Collection[bytes], view: View | None = None
) -> dict[bytes, bytes | None]:
    """Not decoded or verified yet, and None where one is missing. A view that names them tells thinning from damage."""
    found: dict[bytes, bytes | None] = {}
    tried: set[PackedChunk] = set()
    wanted = list(hashes)
    while wanted:
        rows = await source.fetch(
            "select wanted, c.* from unnest($2::bytea[]) wanted left join lateral"
            " (select pack, start, size, length, data from pgfs_data.chunk"
            "  where workspace = $1 and hash = wanted offset 0) c on true"
            " where $3::int8multirange is null or pgfs_data.readable($1, $3)",
            workspace, wanted, view,
        )  # fmt: skip
        found |= {row[0]: row[5] for row in rows}
        places = {PackedChunk(*row[:5]) for row in rows if row[1]} - tried
        found |= await packs.read(source, workspace, list(places))
        # gc may have moved a chunk and deleted its pack since the query. It is missing only if its row stays the same.
        tried |= places
        wanted = [place.hash for place in places if found[place.hash] is None]
    return found


async def lacking(source: Database | Connection, workspace: int, hashes: Collection[bytes]) -> set[bytes]:
    rows = await source.fetch(
        "select wanted from unnest($2::bytea[]) wanted"
        " where (select true from pgfs_data.chunk where workspace = $1 and hash = wanted) is null",
        workspace, list(hashes),
    )  # fmt: skip
    return {row[0] for row in rows}


async def intact_in_packs(
    database: Database, workspace: int, hashes: Collection[bytes], is_encrypted: bool
) -> set[bytes]:
    """Downloads them: a row does not show that its object is lost or damaged."""
    rows = await database.fetch(
        f"select c.* from unnest($2::bytea[]) wanted, lateral (select {packs.PLACE} from pgfs_data.chunk"
        " where workspace = $1 and hash = wanted offset 0) c where c.pack is not null",
        workspace, list(hashes),
    )  # fmt: skip
    found = await packs.read(database, workspace, [PackedChunk(*row) for row in rows])
    return {digest for digest, data in found.items() if data and ciphers.is_intact(digest, data, is_encrypted)}
