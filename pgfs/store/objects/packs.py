"""Builds, uploads and reads packs: objects that hold many chunks. docs/internals/storage.md gives the format."""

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
"""The columns of `chunk` that make up a PackedChunk."""
ALL_PLACES = f"select {PLACE} from pgfs_data.chunk where workspace = $1 and pack is not null order by pack, start"
PLACES_PER_READ = 512
"""How many rows of ALL_PLACES to pass to read() at a time. Their chunks take at most 32 MiB."""
_GAP_BYTES = 256 << 10
"""Downloading this many unwanted bytes between two chunks is quicker than a second request."""
_LEVEL = 1

_failed: set[BucketLocation] = set()
"""The buckets whose last upload failed."""


class PackedChunk(NamedTuple):
    """The place of a chunk in a pack."""

    hash: bytes
    pack: UUID
    start: int
    size: int
    """The bytes that it takes in the pack."""
    length: int
    """The length of its content."""


class UploadedPack(NamedTuple):
    """A pack that has been uploaded. No chunk may refer to it before confirm() has succeeded."""

    id: UUID
    places: list[PackedChunk]

    @property
    def size(self) -> int:
        return self.places[-1].start + self.places[-1].size

    @property
    def columns(self) -> list[tuple[Any, ...]]:
        return list(zip(*self.places, strict=True))


SENT = f"unnest($2::bytea[], $3::uuid[], $4::integer[], $5::integer[], $6::integer[]) sent({PLACE})"
"""An SQL table of a pack's chunks. Pass UploadedPack.columns as $2 to $6."""


def split_into_packs(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Splits the items, in order, into groups of about PACK_BYTES."""
    group, size = list[T](), 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= PACK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


async def send(
    database: Database, workspace: int, location: BucketLocation, chunks: Mapping[bytes, Buffer]
) -> UploadedPack | None:
    """Announces a pack of these encoded chunks, and uploads it. Returns None if the bucket setting has changed."""
    if location in _failed:  # probe first, or each retry during an outage would leave a row in `pack`
        await buckets.probe(location)
    sent, data = await asyncio.to_thread(_build, chunks, location.is_encrypted)
    async with database.transaction() as connection:
        # This lock also makes a change of the bucket setting wait for the transaction.
        await connection.execute("select pgfs_data.keep_chunks($1)", workspace)
        if await buckets.load(connection, workspace) != location:
            return None
        origin = await connection.fetchval(
            "insert into pgfs_data.pack (workspace, id, size) values ($1, $2, $3) returning origin",
            workspace, sent.id, len(data),
        )  # fmt: skip
    try:
        await location.store.put(location.key(origin, sent.id), data)
    except PgfsError:
        _failed.add(location)
        raise
    _failed.discard(location)
    return sent


async def confirm(connection: Connection, workspace: int, sent: UploadedPack) -> bool:
    """Marks the pack as stored. Call it in the transaction that makes chunks refer to the pack.

    It returns False if gc has declared the upload abandoned. The object may be deleted then, and must not be used.
    """
    await connection.execute("select pgfs_data.keep_chunks($1)", workspace)
    query = "update pgfs_data.pack set state = 'stored' where workspace = $1 and id = $2 and state = 'announced'"
    return bool(await connection.fetchval(f"{query} returning true", workspace, sent.id))


async def read(
    source: Database | Connection, workspace: int, places: Sequence[PackedChunk]
) -> dict[bytes, bytes | None]:
    """Downloads chunks, and returns them in their stored form, unverified. A chunk whose object is gone is None."""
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
    location, origins = BucketLocation(*rows[0][2:]), {row[0]: row[1] for row in rows}

    async def take(run: list[PackedChunk]) -> None:
        pack, first, end = run[0].pack, run[0].start, max(place.start + place.size for place in run)
        if (data := await location.store.get(location.key(origins[pack], pack), first, end)) is not None:
            for digest, _, start, size, length in run:
                found[digest] = _unpacked(
                    data[start - first : start - first + size], size, length, location.is_encrypted
                )

    await s3.run_concurrently(map(take, _runs(place for place in places if place.pack in origins)))
    return found


def _runs(places: Iterable[PackedChunk]) -> Iterator[list[PackedChunk]]:
    """Groups the chunks that lie close enough together in one pack to be read by one request."""
    for _, own in groupby(sorted(places, key=lambda place: place[1:]), lambda place: place.pack):
        run: list[PackedChunk] = []
        for place in own:
            if run and place.start > run[-1].start + run[-1].size + _GAP_BYTES:
                yield run
                run = []
            run.append(place)
        yield run


def _build(chunks: Mapping[bytes, Buffer], is_encrypted: bool) -> tuple[UploadedPack, bytes]:
    from pgfs.store.content.zstandard import zstd  # imported late, since most workspaces have no bucket

    sent, pieces, start = UploadedPack(uuid.uuid4(), []), [], 0
    for digest, stored in chunks.items():
        piece = stored if is_encrypted else min(stored, zstd.compress(stored, _LEVEL), key=len)
        sent.places.append(PackedChunk(digest, sent.id, start, len(piece), ciphers.length(stored, is_encrypted)))
        pieces.append(piece)
        start += len(piece)
    return sent, b"".join(pieces)


def _unpacked(piece: bytes, size: int, length: int, is_encrypted: bool) -> bytes:
    """Decompresses a chunk of a pack. Damaged data is returned as it is, and fails the caller's hash check."""
    from pgfs.store.content.zstandard import zstd

    if not is_encrypted and size < length:
        with contextlib.suppress(zstd.ZstdError):
            return zstd.ZstdDecompressor().decompress(piece, length)
    return piece
