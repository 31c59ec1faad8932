"""A backup's bytes: compressed records, each with a checksum over all that came before it."""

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


class _Stream:
    header: Header

    def __init__(self, file: IO[bytes], path: str | None) -> None:
        self._file, self._path = file, path
        self._checksum = hashlib.sha256(MAGIC).digest()
        self._rows: Counter[str] = Counter()
        self.bytes = 0
        self.end = Trailer({})

    def report(self) -> Backup:
        h, rows = self.header, dict(self._rows)
        since = str(h.since) if h.since else None
        return Backup(
            str(h.id), since, h.name, h.taken_at, self._path, self.bytes, rows, h.is_encrypted, self.end.damaged
        )

    def _advance(self, payload: bytes) -> bytes:
        self._checksum = hashlib.sha256(self._checksum + payload).digest()
        return self._checksum


class FrameWriter(_Stream):
    def __init__(self, file: IO[bytes], path: str | None, header: Header) -> None:
        super().__init__(file, path)
        self.header = header
        self._write(MAGIC)
        self._frame(msgspec.msgpack.encode(header))

    def add(self, page: Rows) -> None:
        plain, half = msgspec.msgpack.encode(page), len(page.rows) // 2
        if len(plain) > _USUAL_BYTES and half:
            self.add(Rows(page.table, page.rows[:half]))
            self.add(Rows(page.table, page.rows[half:]))
        else:
            self._frame(plain)
            self._rows[page.table] += len(page.rows)

    def finish(self, lacking: Collection[bytes] = (), damaged: Sequence[DamagedFile] = ()) -> None:
        self.end = Trailer(dict(self._rows), sorted(lacking), list(damaged))
        self._frame(msgspec.msgpack.encode(self.end))
        self._file.flush()

    def _frame(self, plain: bytes) -> None:
        payload = zstd.compress(plain)
        if max(len(plain), len(payload)) > _MOST_BYTES:
            raise PgfsError(f"A row is larger than the {_MOST_BYTES >> 20} MiB that a backup allows.", "use pg_dump")
        self._write(_PREFIX.pack(len(payload), _guard(len(payload)), self._advance(payload)))
        self._write(payload)

    def _write(self, data: bytes) -> None:
        self.bytes += len(data)
        while data:  # an unbuffered file may take a part
            data = data[self._file.write(data) :]


class FrameReader(_Stream):
    """Gives out nothing that has not passed its checksum."""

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
        """The backup is whole only once this has ended."""
        while isinstance(record := self._record(partial(decode_next, self.header)), Rows):
            self._rows[record.table] += len(record.rows)
            yield record
        self.end = record
        if record.rows != self._rows:
            raise self._damaged("does not hold the rows that it counts")
        if self._read(1):
            raise self._damaged(f"goes on after its end at byte {self.bytes - 1:,}")

    def _record(self, decode: Callable[[bytes], T]) -> T:
        damaged = self._damaged(f"is damaged in the frame at byte {self.bytes:,}")
        length, guard, checksum = _PREFIX.unpack(self._exactly(_PREFIX.size))
        if guard != _guard(length) or length > _MOST_BYTES:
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
    for earlier, later in pairwise(readers):
        if (since := later.header.since) is None:
            raise PgfsError(
                f"{later.name} is a full backup, so it cannot follow another.",
                "give one full backup, and then its increments, oldest first",
            )
        if since != earlier.header.id:
            found = next((reader.name for reader in readers if reader.header.id == since), None)
            cause = f"{later.name} follows {found or f'backup {since}, which is missing'}, and not {earlier.name}."
            raise PgfsError(cause, "give the full backup and every increment, oldest first")


def _guard(length: int) -> int:
    """Tells a damaged length from a stream that was cut short."""
    return zlib.crc32(length.to_bytes(4))
