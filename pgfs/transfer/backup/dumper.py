"""Reads a workspace's rows from one snapshot, a page at a time. For an increment, `earlier` is the previous header."""

import shlex
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.versions import View, first_version, segment_of
from pgfs.store.content import ciphers
from pgfs.store.log import backup_tables
from pgfs.store.objects import packs
from pgfs.store.objects.packs import PackedChunk
from pgfs.store.pg.database import is_about_corruption
from pgfs.store.pg.snapshots import Snapshot
from pgfs.transfer.backup.records import Header, Rows
from pgfs.transfer.stored_tree import BlockingDatabase

_PAGE_CHUNKS, _HISTORY_PAGE_ROWS, _OTHER_PAGE_ROWS = 64, 1000, 200
_HASHES_PER_FETCH = 100 * _PAGE_CHUNKS
_LAST_VERSION = 2**63 - 2
_ATTACHMENTS = """
    select sha256(convert_to((a -> 'chunks')::text, 'UTF8')) as id, a -> 'chunks' as chunks
    from pgfs_data.savepoint s, jsonb_array_elements(s.attachments) a where s.workspace = $1
"""
# The chunks that only new rows refer to. A chunk that an older row refers to is in an earlier backup already.
_NEW_CHUNKS = f"""
    select hash from (
        select chunk, version <@ $2::int8multirange from ({backup_tables.CHUNK_USES}) in_files
        union all
        select decode(named, 'hex'), a.id not in (select unnest($3::bytea[]))
        from ({_ATTACHMENTS}) a, jsonb_array_elements_text(a.chunks) named
    ) uses(hash, is_new)
    group by hash having bool_and(is_new)
"""


async def describe(snapshot: Snapshot, branch: Branch, earlier: Header | None) -> Header:
    """Builds the backup's header. Raises if an increment cannot follow `earlier`."""
    number, columns = branch.workspace_id, await backup_tables.catalog(snapshot)
    own = await snapshot.row(f"{backup_tables.selecting('workspace', columns['workspace'])} where id = $1", number)
    facts = await snapshot.row(
        f"""
        select name, uuid::text, next_segment, now(), array(select name from pgfs_data.migration order by name),
               (select chain from pgfs_data.seal where workspace = $1 and kind = 'purge' order by id desc limit 1),
               array(select distinct id from ({_ATTACHMENTS}) a)
        from pgfs_data.workspace where id = $1
        """,
        number,
    )
    if own is None or facts is None or own["deleted_at"]:
        raise PgfsError(f"Workspace {branch.workspace} no longer exists.", "pgfs workspaces")
    name, identity, next_segment, now, migrations, purge, attachments = facts
    heads = await snapshot.fetch("select head, chain from pgfs_data.branch where workspace = $1 order by head", number)
    header = Header(
        uuid.uuid4(), earlier.id if earlier else None, now, migrations, branch.database,
        uuid.UUID(identity), name, dict(own.items()),
        {table: listed for table, listed in columns.items() if not (earlier and table in backup_tables.THINNING)},
        [(head, chain) for head, chain in heads], next_segment, purge, attachments,
    )  # fmt: skip
    if earlier and (obstacle := await _obstacle(snapshot, number, header, earlier)):
        hint = f"take a full backup: pgfs -w {shlex.quote(name)} backup FILE"
        raise PgfsError(f"No incremental backup can follow that backup: {obstacle}.", hint)
    return header


async def missing_chunks(snapshot: Snapshot, workspace: int, earlier: Header | None) -> set[bytes]:
    """The chunks that this backup's rows refer to, and that the database does not have."""
    rows = await snapshot.fetch(
        f"select hash from ({_NEW_CHUNKS}) named where not pgfs_data.is_lost(hash)"
        " and (select true from pgfs_data.chunk c where c.workspace = $1 and c.hash = named.hash) is null",
        workspace, *_new_chunks_arguments(earlier),
    )  # fmt: skip
    return {row[0] for row in rows}


def pages(
    database: BlockingDatabase,
    snapshot: Snapshot,
    workspace: int,
    header: Header,
    earlier: Header | None,
    lacking: set[bytes],
) -> Iterator[Rows]:
    """Yields the rows of every table in the header. Damaged chunks are left out.

    `lacking` is both input and output. The chunks in it are read even if they are not new, since they may have been
    repaired. Each chunk that is read is then removed from the set if it is intact, and added if it is not.
    """

    async def start(query: str, *arguments: object) -> Any:
        async with snapshot.connection() as connection:
            return await connection.cursor(query, *arguments)

    async def fetch(cursor: Any, count: int) -> list[tuple[Any, ...]]:
        async with snapshot.connection():
            return [tuple(row) for row in await cursor.fetch(count)]

    def chunks() -> Iterator[Mapping[bytes, bytes | None]]:
        which = f"hash in (({_NEW_CHUNKS}) union select unnest($4::bytea[]))" if earlier else "true"
        arguments = (workspace, *_new_chunks_arguments(earlier), list(lacking)) if earlier else (workspace,)
        packed = f"select * from ({packs.ALL_PLACES}) c where {which} order by pack, start"
        cursor = database.call(start(packed, *arguments))
        while rows := database.call(fetch(cursor, packs.PLACES_PER_READ)):
            yield database.call(packs.read(snapshot, workspace, [PackedChunk(*row) for row in rows]))
        unpacked = f"select hash from pgfs_data.chunk where workspace = $1 and pack is null and {which}"
        cursor = database.call(start(unpacked, *arguments))
        database.call(snapshot.fetch("savepoint chunks"))
        while rows := database.call(fetch(cursor, _HASHES_PER_FETCH)):
            for first in range(0, len(rows), _PAGE_CHUNKS):
                yield database.call(
                    _stored(snapshot, workspace, [row[0] for row in rows[first : first + _PAGE_CHUNKS]])
                )

    for table in filter(header.tables.__contains__, backup_tables.CARRIED):
        if table == "chunk":
            for found in chunks():
                sound = [row for row in found.items() if _is_sound(*row, header)]
                lacking.update(found)
                lacking.difference_update(digest for digest, _ in sound)
                for first in range(0, len(sound), _PAGE_CHUNKS):
                    yield Rows(table, list(sound[first : first + _PAGE_CHUNKS]))
            continue
        query = f"{backup_tables.selecting(table, header.tables[table])} where workspace = $1"
        if earlier and table in backup_tables.HISTORY:
            opening = start(
                f"{query} and {backup_tables.HISTORY[table]} <@ $2::int8multirange", workspace, _after(earlier)
            )
        else:
            opening = start(query, workspace)
        cursor = database.call(opening)
        while rows := database.call(
            fetch(cursor, _HISTORY_PAGE_ROWS if table in backup_tables.HISTORY else _OTHER_PAGE_ROWS)
        ):
            yield Rows(table, rows)


async def _stored(snapshot: Snapshot, workspace: int, hashes: list[bytes]) -> dict[bytes, bytes | None]:
    """Reads chunks from their rows. It gives None for each that PostgreSQL finds corrupt, and reads the others."""
    try:
        rows = await snapshot.fetch(
            "select c.* from unnest($2::bytea[]) wanted,"
            " lateral (select hash, pgfs_data.data_of(c) from pgfs_data.chunk c"
            "          where workspace = $1 and hash = wanted offset 0) c",
            workspace, hashes,
        )  # fmt: skip
    except PgfsError as error:
        if not is_about_corruption(error):
            raise
        await snapshot.fetch("rollback to savepoint chunks")
        found: dict[bytes, bytes | None] = dict.fromkeys(hashes)
        for digest in hashes if len(hashes) > 1 else ():
            found |= await _stored(snapshot, workspace, [digest])
        return found
    return dict.fromkeys(hashes) | {row[0]: row[1] for row in rows}


def _is_sound(digest: bytes, stored: bytes | None, header: Header) -> bool:
    return stored is not None and ciphers.is_intact(digest, stored, header.is_encrypted)


def _new_chunks_arguments(earlier: Header | None) -> tuple[View, list[bytes]]:
    """The values of $2 and $3 in _NEW_CHUNKS."""
    return (_after(earlier), earlier.attachments) if earlier else (((0, _LAST_VERSION),), [])


def _after(earlier: Header) -> View:
    """The versions that may have been added since the earlier backup.

    Those are the rest of each segment that held a branch's head, and all later segments. No other segment can grow, and
    segments are committed in the order of their numbers.
    """
    grown = [(head + 1, first_version(segment_of(head) + 1) - 1) for head, _ in earlier.heads]
    return (*grown, (first_version(earlier.next_segment), _LAST_VERSION))


async def _obstacle(snapshot: Snapshot, workspace: int, header: Header, earlier: Header) -> str | None:
    """The reason why no increment can follow the earlier backup, or None if one can."""
    if (earlier.uuid, earlier.database) != (header.uuid, header.database):
        return f'it is a backup of "{earlier.name}", which is another workspace or in another database'
    if earlier.migrations != header.migrations:
        return "the schema has been upgraded since"
    if earlier.purge != header.purge:
        return "it contains data that has been purged since"
    if await backup_tables.is_any_sealed(snapshot, workspace, _after(earlier)):
        return "gc has thinned history that is newer than that backup"
    if header.next_segment < earlier.next_segment or not await backup_tables.has_heads(
        snapshot, workspace, earlier.heads
    ):
        return "the workspace's history no longer leads through that backup's last versions"
    return None
