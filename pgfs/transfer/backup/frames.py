"""Writes and reads a backup's frames. Each holds one compressed record, and a checksum of the backup up to there."""

import hashlib
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import IO, TypeVar

import msgspec

from pgfs.errors import DamageError, PgfsError
from pgfs.model.backups import Backup, DamagedFile
from pgfs.store.content.zstandard import zstd
from pgfs.transfer.backup.records import Header, Rows, Trailer, decode_header, decode_next
from pgfs.util.decoding import UNREADABLE

T = TypeVar("T")

_SIGNATURE = b"pgfs backup "
MAGIC = _SIGNATURE + b"1\n"
_PREFIX = struct.Struct(">II32s")
_USUAL_BYTES, _MOST_BYTES = 8 << 20, 256 << 20
ANOTHER_COPY = "use another copy of it, or take a new backup"


class _FrameStream:
    """The state that writing and reading share: the running checksum, and the counts for the report."""

    header: Header

    def __init__(self, file: IO[bytes], path: str | None) -> None:
        self._file, self._path = file, path
        self._checksum = hashlib.sha256(MAGIC).digest()
        self._rows: Counter[str] = Counter()
        self.bytes = 0
        self.trailer = Trailer({})

    def report(self) -> Backup:
        h, rows = self.header, dict(self._rows)
        since = str(h.since) if h.since else None
        return Backup(
            str(h.id), since, h.name, h.taken_at, self._path, self.bytes, rows, h.is_encrypted, self.trailer.damaged
        )

    def _advance(self, payload: bytes) -> bytes:
        self._checksum = hashlib.sha256(self._checksum + payload).digest()
        return self._checksum


class FrameWriter(_FrameStream):
    """Writes one backup. The backup is valid only after finish()."""

    def __init__(self, file: IO[bytes], path: str | None, header: Header) -> None:
        super().__init__(file, path)
        self.header = header
        self._write(MAGIC)
        self._frame(msgspec.msgpack.encode(header))

    def add(self, page: Rows) -> None:
        """Writes a page of rows, split into several frames if it is large."""
        plain, half = msgspec.msgpack.encode(page), len(page.rows) // 2
        if len(plain) > _USUAL_BYTES and half:
            self.add(Rows(page.table, page.rows[:half]))
            self.add(Rows(page.table, page.rows[half:]))
        else:
            self._frame(plain)
            self._rows[page.table] += len(page.rows)

    def finish(self, lacking: Collection[bytes] = (), damaged: Sequence[DamagedFile] = ()) -> None:
        self.trailer = Trailer(dict(self._rows), sorted(lacking), list(damaged))
        self._frame(msgspec.msgpack.encode(self.trailer))
        self._file.flush()

    def _frame(self, plain: bytes) -> None:
        payload = zstd.compress(plain)
        if max(len(plain), len(payload)) > _MOST_BYTES:
            raise PgfsError(f"A row is larger than the {_MOST_BYTES >> 20} MiB that a backup allows.", "use pg_dump")
        self._write(_PREFIX.pack(len(payload), _length_checksum(len(payload)), self._advance(payload)))
        self._write(payload)

    def _write(self, data: bytes) -> None:
        self.bytes += len(data)
        while data:  # an unbuffered file may write only part of the data
            data = data[self._file.write(data) :]


class FrameReader(_FrameStream):
    """Reads one backup. It returns a record only after verifying its checksum."""

    def __init__(self, file: IO[bytes], path: str | None) -> None:
        super().__init__(file, path)
        self.name = path or "The stream"
        if (magic := self._read(len(MAGIC))) != MAGIC:
            if magic.startswith(_SIGNATURE) and len(magic) == len(MAGIC):
                raise PgfsError(f"{self.name} has a backup format that this pgfs does not know.", "upgrade pgfs")
            fault = "is not a pgfs backup" if magic else "is empty"
            raise DamageError(f"{self.name} {fault}.", "name a file that pgfs backup wrote")
        self.header = self._record(decode_header)

    def pages(self) -> Iterator[Rows]:
        """Yields the pages, and then sets `trailer`. The backup is known to be complete only once this has ended."""
        while isinstance(record := self._record(partial(decode_next, self.header)), Rows):
            self._rows[record.table] += len(record.rows)
            yield record
        self.trailer = record
        if record.rows != self._rows:
            raise self._damaged("does not have the number of rows that its last frame states")
        if self._read(1):
            raise self._damaged(f"goes on after its end at byte {self.bytes - 1:,}")

    def _record(self, decode: Callable[[bytes], T]) -> T:
        damaged = self._damaged(f"is damaged in the frame at byte {self.bytes:,}")
        length, guard, checksum = _PREFIX.unpack(self._exactly(_PREFIX.size))
        if guard != _length_checksum(length) or length > _MOST_BYTES:
            raise damaged
        if self._advance(payload := self._exactly(length)) != checksum:
            raise damaged
        try:
            return decode(zstd.ZstdDecompressor().decompress(payload, _MOST_BYTES))
        except (zstd.ZstdError, ValueError, *UNREADABLE):
            raise damaged from None

    def _exactly(self, count: int) -> bytes:
        if len(data := self._read(count)) < count:
            raise self._damaged(f"is cut short after {self.bytes:,} bytes")
        return data

    def _read(self, count: int) -> bytes:
        parts = []
        try:
            while count and (part := self._file.read(count)):
                parts.append(part)
                count -= len(part)
                self.bytes += len(part)
        except OSError as error:
            raise PgfsError(f"{self.name} cannot be read: {error.strerror or error}.", ANOTHER_COPY) from None
        return b"".join(parts)

    def _damaged(self, fault: str) -> DamageError:
        return DamageError(f"{self.name} {fault}.", ANOTHER_COPY)


def require_order(readers: Sequence[FrameReader]) -> None:
    """Raises unless each backup is an increment to the one before it."""
    for earlier, later in pairwise(readers):
        if (since := later.header.since) is None:
            raise PgfsError(
                f"{later.name} is a full backup, so it cannot follow another.",
                "give one full backup, and then its incremental backups, oldest first",
            )
        if since != earlier.header.id:
            found = next((reader.name for reader in readers if reader.header.id == since), None)
            cause = f"{later.name} follows {found or f'backup {since}, which is missing'}, and not {earlier.name}."
            raise PgfsError(cause, "give the full backup and every incremental backup, oldest first")


def _length_checksum(length: int) -> int:
    """A checksum of a frame's length. Without it, a damaged length would look like a truncated backup."""
    return zlib.crc32(length.to_bytes(4))
