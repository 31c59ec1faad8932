"""The records in a backup's frames, and their decoding. The fields and tags are a stored format."""

import functools
from datetime import datetime
from types import GenericAlias
from typing import Annotated, Any
from uuid import UUID

import msgspec

from pgfs.errors import DamageError
from pgfs.model.backups import DamagedFile
from pgfs.store.content import ciphers
from pgfs.store.log.backup_tables import NATIVE

_MOST_ROWS = 10_000
"""The limit for one frame. Like the other limits here, it keeps a small malicious backup from using gigabytes."""
_FEW = msgspec.Meta(max_length=500)
_Hash = Annotated[bytes, msgspec.Meta(min_length=32)]

Columns = Annotated[list[tuple[str, str]], _FEW]
"""Names and PostgreSQL types, in the order of a row's values."""


class Header(msgspec.Struct, frozen=True, tag="header"):
    """The first record. It describes the workspace, and the columns of each table that follows."""

    id: UUID
    since: UUID | None
    """For an increment, the id of the backup that it follows."""
    taken_at: datetime
    migrations: Annotated[list[str], _FEW]
    database: str
    uuid: UUID
    name: str
    workspace: dict[str, Any]
    """The other columns of the workspace's row."""
    tables: Annotated[dict[str, Columns], _FEW]
    heads: list[tuple[int, _Hash]]
    """Each branch's version and chain. From this field and the next three, an increment works out what is new."""
    next_segment: int
    purge: bytes | None
    """The chain of the latest seal of a purge."""
    attachments: list[_Hash]
    """For each attachment of a savepoint, a hash of its list of chunks."""

    @property
    def is_encrypted(self) -> bool:
        return self.workspace.get("key_check") is not None


class Rows(msgspec.Struct, frozen=True, tag="rows"):
    """One page of one table's rows."""

    table: str
    rows: list[tuple[Any, ...]]


class Trailer(msgspec.Struct, frozen=True, tag="end", omit_defaults=True):
    """The last record. `rows` has the number of rows of each table."""

    rows: Annotated[dict[str, int], _FEW]
    lacking: list[_Hash] = []
    """The chunks that were missing or damaged, including those that the earlier backups of the series still lack."""
    damaged: list[DamagedFile] = []


class _PackedHeader(Header, frozen=True, tag="header"):
    workspace: Annotated[dict[str, msgspec.Raw], _FEW]


class _PackedRows(msgspec.Struct, frozen=True, tag="rows"):
    table: str
    rows: msgspec.Raw


_headers = msgspec.msgpack.Decoder(_PackedHeader)
_others = msgspec.msgpack.Decoder(_PackedRows | Trailer)


def decode_header(packed: bytes) -> Header:
    """Raises ValueError or one of msgspec's errors if the record is not a valid header."""
    header = _headers.decode(packed)
    kinds = {table: dict(columns) for table, columns in header.tables.items()}
    if (
        any(not columns or len(columns) != len(kinds[table]) for table, columns in header.tables.items())
        or kinds.get("workspace", {}).keys() != header.workspace.keys()
        or not header.workspace
        or not kinds.get("chunk", {}).items() >= {("hash", "bytea"), ("data", "bytea")}
    ):
        raise ValueError("its columns do not fit")
    row = {
        name: msgspec.msgpack.decode(header.workspace[name], type=_value(kind))
        for name, kind in kinds["workspace"].items()
    }
    fields: dict[str, Any] = msgspec.structs.asdict(header) | {"workspace": row}
    return Header(**fields)


def decode_next(header: Header, packed: bytes) -> Rows | Trailer:
    """Decodes a record after the header, and checks each value against its column's type. Raises as decode_header()."""
    record: _PackedRows | Trailer = _others.decode(packed)
    if isinstance(record, Trailer):
        return record
    if record.table == "workspace" or record.table not in header.tables:
        raise ValueError("the header has no such rows")
    return Rows(record.table, _rows(*(kind for _, kind in header.tables[record.table])).decode(record.rows))


@functools.lru_cache
def _rows(*kinds: str) -> "msgspec.msgpack.Decoder[list[tuple[Any, ...]]]":
    row = GenericAlias(tuple, tuple(map(_value, kinds)))
    return msgspec.msgpack.Decoder(
        Annotated[GenericAlias(list, row), msgspec.Meta(min_length=1, max_length=_MOST_ROWS)]
    )


def _value(kind: str) -> Any:
    return NATIVE.get(kind, str) | None


def chunks_in(header: Header, page: Rows) -> dict[bytes, bytes]:
    """The chunks in a page, by hash. It is empty for a page of any other table."""
    if page.table != "chunk":
        return {}
    names = [name for name, _ in header.tables["chunk"]]
    digest, data = names.index("hash"), names.index("data")
    return {row[digest]: row[data] or b"" for row in page.rows}


def require_sound_chunks(header: Header, page: Rows, where: str, hint: str) -> None:
    """Raises DamageError if a chunk in the page fails its hash. pgfs never writes such a chunk to a backup."""
    if page.table == "chunk":
        names = [name for name, _ in header.tables["chunk"]]
        digest, data = names.index("hash"), names.index("data")
        for row in page.rows:
            if None in (row[digest], row[data]) or not ciphers.is_intact(row[digest], row[data], header.is_encrypted):
                raise DamageError(f"Chunk {(row[digest] or b'')[:32].hex()} of {where} is damaged.", hint)
