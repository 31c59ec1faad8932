"""A seal is the checksum of all batches that gc or purge have changed, or may change.

It holds the sum of their rows' hashes. So a transaction that removes a few rows can adjust it without reading the rest,
and a row that was tampered with leaves a wrong sum even after gc has removed it.
"""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from pgfs.store.log import runs
from pgfs.store.pg.database import Connection, Database

Kind = Literal["gc", "purge"]

FIRST_CHAIN = bytes(32)
_BYTES = 256  # a sum of short hashes can be forged by a birthday search
_MODULUS = 1 << 8 * _BYTES
_encode = msgspec.msgpack.Encoder().encode


def total_of(table: str, rows: Iterable[Iterable[Any]]) -> int:
    """The sum of the hashes of whole rows. As in a batch's digest, the workspace's number is left out."""
    hashed = (runs.hashed(tuple(row)) if table == "operation" else tuple(row)[1:] for row in rows)
    return sum(int.from_bytes(hashlib.shake_128(_encode((table, *row))).digest(_BYTES)) for row in hashed)


def packed(total: int) -> bytes:
    return (total % _MODULUS).to_bytes(_BYTES)


def chained(previous: bytes, number: int, at: datetime, kind: str, actor: str | None, total: bytes) -> bytes:
    return hashlib.sha256(previous + _encode((number, at, kind, actor, total))).digest()


async def purges(database: Database, workspace: int) -> int:
    """The number of purges so far. Data that was read before the latest one may have been purged."""
    return int(
        await database.value("select count(*) from pgfs_data.seal where workspace = $1 and kind = 'purge'", workspace)
    )


async def last_purge(database: Database, workspace: int) -> int:
    """The number of the latest purge's seal, or 0."""
    query = "select coalesce(max(id), 0) from pgfs_data.seal where workspace = $1 and kind = 'purge'"
    return int(await database.value(query, workspace))


async def append(connection: Connection, workspace: int, kind: Kind, actor: str | None, change: int) -> None:
    """Adds `change` to the sum. Call it in the upkeep_locks.transaction() that changes the rows."""
    last = await connection.fetchrow(
        "select id, total, chain from pgfs_data.seal where workspace = $1 order by id desc limit 1", workspace
    )
    number, total, previous = last or (0, b"", FIRST_CHAIN)
    columns = number + 1, datetime.now(UTC), kind, actor, packed(int.from_bytes(total) + change)
    await connection.execute(
        "insert into pgfs_data.seal values ($1, $2, $3, $4, $5, $6, $7)",
        workspace,
        *columns,
        chained(previous, *columns),
    )
