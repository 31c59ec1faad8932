"""The files of an embedded database, as far as it takes to keep them together and to compare two copies.

A database is its main file together with its side files: a write-ahead log, or a rollback journal. In SQLite a mere
reader may move pages from those into the main file, so equal databases need not have equal files.
"""

import struct
from typing import NamedTuple

WAL, JOURNAL, SHM = b"-wal", b"-journal", b"-shm"
"""SQLite's side files. The last is an index that it rebuilds, and holds no data."""
DUCKDB_WAL = b".wal"
SUFFIXES = (WAL, JOURNAL, SHM, DUCKDB_WAL)
SIGNATURE_BYTES = 16

_WAL_ORDERS = {b"\x37\x7f\x06\x82": "<", b"\x37\x7f\x06\x83": ">"}
"""The magic number tells the byte order of the checksums."""
_JOURNAL_MAGIC = b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7"
_SIGNATURES = (b"SQLite format 3\0", *_WAL_ORDERS, _JOURNAL_MAGIC)
_LMDB_LOCK_MAGIC = b"\xde\xc0\xef\xbe"
LMDB_LOCK_SIZES = range(192, 1 << 20, 64)
"""A header, and a slot for each reader."""
_PAGE_SIZES = {1 << bits for bits in range(9, 17)}
_WAL_HEADER, _FRAME_HEADER, _JOURNAL_HEADER = (
    struct.Struct(">8xI4x8sII"),
    struct.Struct(">II8sII"),
    struct.Struct(">8s5I"),
)
_WORD = 0xFFFFFFFF


class Pending(NamedTuple):
    """The size and pages that replace the main file's own when the next program opens the database."""

    size: int
    pages: dict[int, bytes]
    """By their offsets."""

    def applied(self, data: bytes, start: int, end: int) -> bytearray:
        """`data` is what the main file has from `start` on. No page straddles `start` or `end`."""
        image = bytearray(data[: end - start].ljust(end - start, b"\0"))
        for offset, page in self.pages.items():
            if start <= offset < end:
                image[offset - start : offset - start + len(page)] = page
        return image


def main_of(name: bytes) -> bytes | None:
    """The name or path of the database, if this is named like a side file."""
    main = next((name.removesuffix(suffix) for suffix in SUFFIXES if name.endswith(suffix)), None)
    return main if main and not main.endswith(b"/") else None


def files_of(main: bytes) -> list[bytes]:
    return [main, *(main + suffix for suffix in SUFFIXES)]


def has_signature(start: bytes) -> bool:
    """Whether a file starts like a database, WAL or journal. Its name is no proof: notes-journal may be anything."""
    return start.startswith(_SIGNATURES) or (start[8:12] == b"DUCK" and b"\0" in start)


def is_lmdb_lock(start: bytes) -> bool:
    """LMDB notes its readers in that file, and the first program to open the database fills it anew."""
    return start.startswith(_LMDB_LOCK_MAGIC) and int.from_bytes(start[4:8], "little") & 0xFFF in (1, 2)


def guarded_by(path: bytes) -> bytes | None:
    """The path of the data, if this is named like LMDB's lock file."""
    if path.endswith(b"/lock.mdb"):
        return path.removesuffix(b"lock.mdb") + b"data.mdb"
    return path.removesuffix(b"-lock") if path.endswith(b"-lock") else None


def pending(size: int, wal: bytes, journal: bytes) -> Pending:
    """Works out what the WAL and the journal change. SQLite discards both if the database is empty."""
    if not size:
        return Pending(0, {})
    return _committed(wal, _rolled_back(journal, size))


def _committed(wal: bytes, found: Pending) -> Pending:
    """A log is valid up to the first frame with a wrong salt or checksum, and counts up to the last commit in that."""
    order = _WAL_ORDERS.get(wal[:4])
    if not order or len(wal) < _WAL_HEADER.size:
        return found
    page_size, salt, *sums = _WAL_HEADER.unpack_from(wal)
    if page_size not in _PAGE_SIZES or sums != _checksum(wal[:24], order, 0, 0):
        return found
    size, pages, uncommitted = found.size, dict(found.pages), {}
    frame_size = _FRAME_HEADER.size + page_size
    for start in range(_WAL_HEADER.size, len(wal) - frame_size + 1, frame_size):
        number, count, its_salt, *its_sums = _FRAME_HEADER.unpack_from(wal, start)
        page = wal[start + _FRAME_HEADER.size : start + frame_size]
        if not number or its_salt != salt or its_sums != _checksum(wal[start : start + 8] + page, order, *sums):
            break
        sums, uncommitted[(number - 1) * page_size] = its_sums, page
        if count:
            size = count * page_size
            pages |= uncommitted
            uncommitted = {}
    return Pending(size, pages)


def _checksum(data: bytes, order: str, first: int, second: int) -> list[int]:
    for one, other in struct.iter_unpack(f"{order}II", data):
        first = (first + one + second) & _WORD
        second = (second + other + first) & _WORD
    return [first, second]


def _rolled_back(journal: bytes, size: int) -> Pending:
    """A journal holds the former pages of a transaction that did not finish, in segments that each have a header."""
    if len(journal) < _JOURNAL_HEADER.size or not journal.startswith(_JOURNAL_MAGIC):
        return Pending(size, {})
    *_, former_pages, sector, page_size = _JOURNAL_HEADER.unpack_from(journal)
    if page_size not in _PAGE_SIZES or sector < _JOURNAL_HEADER.size:
        return Pending(size, {})
    found, at, record = Pending(former_pages * page_size, {}), 0, page_size + 8
    while journal.startswith(_JOURNAL_MAGIC, at) and at + sector <= len(journal):
        _, records, nonce, *_ = _JOURNAL_HEADER.unpack_from(journal, at)
        at += sector
        for _ in range(min(records, (len(journal) - at) // record)):
            number, page, checksum = struct.unpack_from(f">I{page_size}sI", journal, at)
            if not number or checksum != (nonce + sum(page[page_size - 200 : 0 : -200])) & _WORD:
                return found
            found.pages[(number - 1) * page_size] = page
            at += record
        at += -at % sector
    return found
