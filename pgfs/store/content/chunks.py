"""Fetches chunks in their stored form, from their rows or from packs, and checks which chunks exist."""

from collections.abc import Collection

from pgfs.model.versions import View
from pgfs.store.content import ciphers
from pgfs.store.objects import packs
from pgfs.store.objects.packs import PackedChunk
from pgfs.store.pg.database import Connection, Database

_FETCH = """
    select wanted, c.* from unnest($2::bytea[]) wanted
    left join lateral (select pack, start, size, length, pgfs_data.data_of(c) {} from pgfs_data.chunk c
                       where workspace = $1 and hash = wanted offset 0) c on true
    where $3::int8multirange is null or pgfs_data.readable($1, $3)
"""
_FETCH_AT_ONCE = _FETCH.format("|| ''::bytea") + "order by wanted"


async def fetch(
    source: Database | Connection,
    workspace: int,
    hashes: Collection[bytes],
    view: View | None = None,
    at_once: bool = False,
) -> dict[bytes, bytes | None]:
    """Returns the chunks by hash, neither decoded nor verified, with None for each that is missing.

    Pass the `view` that refers to the chunks. If gc has thinned that tree meanwhile, the query then raises an error
    that says so, and the missing chunks are not mistaken for damage.

    With `at_once`, the server decompresses all of them before it sends any, so it need not wait for a busy client.
    """
    found: dict[bytes, bytes | None] = {}
    tried: set[PackedChunk] = set()
    wanted = list(hashes)
    while wanted:
        rows = await source.fetch(_FETCH_AT_ONCE if at_once else _FETCH.format(""), workspace, wanted, view)
        found |= {row[0]: row[5] for row in rows}
        places = {PackedChunk(*row[:5]) for row in rows if row[1]} - tried
        found |= await packs.read(source, workspace, list(places))
        # gc may have moved a chunk and deleted its old pack since the query. So look each missing chunk up again,
        # until its row gives a place that has been tried.
        tried |= places
        wanted = [place.hash for place in places if found[place.hash] is None]
    return found


async def lacking(source: Database | Connection, workspace: int, hashes: Collection[bytes]) -> set[bytes]:
    """The hashes that have no row in `chunk`."""
    rows = await source.fetch(
        "select wanted from unnest($2::bytea[]) wanted"
        " where (select true from pgfs_data.chunk where workspace = $1 and hash = wanted) is null",
        workspace, list(hashes),
    )  # fmt: skip
    return {row[0] for row in rows}


async def intact_in_packs(
    database: Database, workspace: int, hashes: Collection[bytes], is_encrypted: bool
) -> set[bytes]:
    """The hashes whose chunks are in packs and undamaged. It downloads them, since their rows cannot show that."""
    rows = await database.fetch(
        f"select c.* from unnest($2::bytea[]) wanted, lateral (select {packs.PLACE} from pgfs_data.chunk"
        " where workspace = $1 and hash = wanted offset 0) c where c.pack is not null",
        workspace, list(hashes),
    )  # fmt: skip
    found = await packs.read(database, workspace, [PackedChunk(*row) for row in rows])
    return {digest for digest, data in found.items() if data and ciphers.is_intact(digest, data, is_encrypted)}
