"""Packs: objects that hold chunks one after another. docs/internals/storage.md gives the format."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from pgfs.errors import PgfsError
from pgfs.store.content import ciphers
from pgfs.store.content.ciphers import Buffer
from pgfs.store.objects import buckets, s3
from pgfs.store.objects.buckets import BucketLocation
from pgfs.store.pg.database import Connection, Database

T = TypeVar("T")

PACK_BYTES = 8 << 20
PLACE = "hash, pack, start, size, length"
"""The columns of a chunk that make a Place."""
ALL_PLACES = f"select {PLACE} from pgfs_data.chunk where workspace = $1 and pack is not null order by pack, start"
PLACES_PER_READ = 512
"""For those who read them all: at most 32 MiB."""
_GAP_BYTES = 256 << 10
"""Reading over this much is quicker than another request."""
_LEVEL = 1

_failed: set[BucketLocation] = set()
"""Where the last upload failed."""


class PackedChunk(NamedTuple):
    hash: bytes
    pack: UUID
    start: int
    size: int
    length: int


class UploadedPack(NamedTuple):
    """A pack that the store has, and no chunk names yet."""

    id: UUID
    places: list[PackedChunk]

    @property
    def size(self) -> int:
        return self.places[-1].start + self.places[-1].size

    @property
    def columns(self) -> list[tuple[Any, ...]]:
        return list(zip(*self.places, strict=True))


SENT = f"unnest($2::bytea[], $3::uuid[], $4::integer[], $5::integer[], $6::integer[]) sent({PLACE})"
"""Takes Sent.columns."""


def split_into_packs(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """In order, as many at a time as make a pack."""
    share, size = list[T](), 0
    for item in items:
        share.append(item)
        if (size := size + size_of(item)) >= PACK_BYTES:
            yield share
            share, size = [], 0
    if share:
        yield share


async def send(
    database: Database, workspace: int, site: BucketLocation, chunks: Mapping[bytes, Buffer]
) -> UploadedPack | None:
    """Takes them as rows would hold them. None if the workspace's setting is no longer that."""
    if site in _failed:  # so that the retries of an outage do not each leave a row
        await buckets.probe(site)
    sent, data = await asyncio.to_thread(_build, chunks, site.is_encrypted)
    async with database.transaction() as connection:
        await connection.execute("select pgfs_data.keep_chunks($1)", workspace)  # a change of the setting waits
        if await buckets.load(connection, workspace) != site:
            return None
        origin = await connection.fetchval(
            "insert into pgfs_data.pack (workspace, id, size) values ($1, $2, $3) returning origin",
            workspace, sent.id, len(data),
        )  # fmt: skip
    try:
        await site.store.put(site.key(origin, sent.id), data)
    except PgfsError:
        _failed.add(site)
        raise
    _failed.discard(site)
    return sent


async def confirm(connection: Connection, workspace: int, sent: UploadedPack) -> bool:
    """Call in the transaction that makes chunks name it. False if gc has given it up, and may have deleted it."""
    await connection.execute("select pgfs_data.keep_chunks($1)", workspace)
    query = "update pgfs_data.pack set state = 'stored' where workspace = $1 and id = $2 and state = 'announced'"
    return bool(await connection.fetchval(f"{query} returning true", workspace, sent.id))


async def read(
    source: Database | Connection, workspace: int, places: Sequence[PackedChunk]
) -> dict[bytes, bytes | None]:
    """As rows would hold them, and not verified. None where the object is gone."""
    found: dict[bytes, bytes | None] = dict.fromkeys(place.hash for place in places)
    if not places:
        return found
    rows = await source.fetch(
        f"select p.id, p.origin, {buckets.COLUMNS} from pgfs_data.bucket b, unnest($2::uuid[]) wanted,"
        " lateral (select * from pgfs_data.pack where workspace = $1 and id = wanted offset 0) p"
        " where b.workspace = $1",
        workspace, list({place.pack for place in places}),
    )  # fmt: skip
    if not rows:
        return found
    site, origins = BucketLocation(*rows[0][2:]), {row[0]: row[1] for row in rows}

    async def take(run: list[PackedChunk]) -> None:
        pack, first, end = run[0].pack, run[0].start, max(place.start + place.size for place in run)
        if (data := await site.store.get(site.key(origins[pack], pack), first, end)) is not None:
            for digest, _, start, size, length in run:
                found[digest] = _unpacked(data[start - first : start - first + size], size, length, site.is_encrypted)

    await s3.run_concurrently(map(take, _runs(place for place in places if place.pack in origins)))
    return found


def _runs(places: Iterable[PackedChunk]) -> Iterator[list[PackedChunk]]:
    """Those that one request reads."""
    for _, own in groupby(sorted(places, key=lambda place: place[1:]), lambda place: place.pack):
        run: list[PackedChunk] = []
        for place in own:
            if run and place.start > run[-1].start + run[-1].size + _GAP_BYTES:
                yield run
                run = []
            run.append(place)
        yield run


def _build(chunks: Mapping[bytes, Buffer], is_encrypted: bool) -> tuple[UploadedPack, bytes]:
    from pgfs.store.content.zstandard import zstd  # most workspaces do without it

    sent, pieces, start = UploadedPack(uuid.uuid4(), []), [], 0
    for digest, stored in chunks.items():
        piece = stored if is_encrypted else min(stored, zstd.compress(stored, _LEVEL), key=len)
        sent.places.append(PackedChunk(digest, sent.id, start, len(piece), ciphers.length(stored, is_encrypted)))
        pieces.append(piece)
        start += len(piece)
    return sent, b"".join(pieces)


def _unpacked(piece: bytes, size: int, length: int, is_encrypted: bool) -> bytes:
    """What is damaged comes back as it is, and fails its hash."""
    from pgfs.store.content.zstandard import zstd

    if not is_encrypted and size < length:
        with contextlib.suppress(zstd.ZstdError):
            return zstd.ZstdDecompressor().decompress(piece, length)
    return piece
