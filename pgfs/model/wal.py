"""Finds the commits in PostgreSQL's write-ahead log. These parts of its format are the same in versions 15 to 18."""

import struct
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

CONTROL_FILE, DIRECTORY = "global/pg_control", "pg_wal"

_PAGE = 8192
_CHECKPOINT = struct.Struct("=40xQI12xQ")  # in pg_control: where recovery starts, the timeline, the next transaction
_PAGE_HEADER = struct.Struct("=2xH4xQ")  # flags, address
_CONTINUES, _LONG_HEADER = 1, 2
_RECORD = struct.Struct("=IIQBB6x")  # length, transaction, previous record, kind, resource manager
_XLOG, _TRANSACTION, _HEAP2, _HEAP = 0, 1, 9, 10
_SHUTDOWN, _SWITCH = 0x00, 0x40
_COMMIT, _ABORT, _COMMIT_PREPARED = 0x00, 0x20, 0x30
_HAS_FLAGS, _HAS_SUBTRANSACTIONS = 0x80, 2
_MULTI_INSERT, _LOCK, _IN_PLACE = 0x50, 0x60, 0x70
_STATISTICS = {2619, 2840, 3429, 3430}  # the tables that ANALYZE writes
_SHORT_DATA, _LONG_DATA, _ORIGIN = 255, 254, 253
_HAS_IMAGE, _HAS_HOLE, _IS_COMPRESSED = 0x10, 0x01, 0x1C
_EPOCH = 946_684_800_000_000
_ENOUGH = 64
"""Bytes of a record. They hold all that is read of it."""


class Commit(NamedTuple):
    at: int
    """In microseconds since 1970."""
    is_change: bool
    """False if the transaction only gathered statistics or locked rows."""
    is_alone: bool
    """False if another transaction had changed rows and was still open. Its backend may have written this commit."""


def next_transaction(control: bytes) -> int:
    """As of the last checkpoint, with the count of wraparounds in its upper half."""
    return int(_CHECKPOINT.unpack_from(control)[2])


def reaches(control: bytes, distance: int, segment_bytes: int, read: Callable[[str, int, int], bytes]) -> bool:
    """Whether the log goes on this far beyond the last checkpoint. `read` takes a file's name, an offset and a size."""
    start, timeline, _ = _CHECKPOINT.unpack_from(control)
    for unit, ahead in ((_PAGE, 0), (segment_bytes, 1)):  # a switch to the next file leaves pages out
        position = ((start + distance) // unit + ahead) * unit
        header = read(_file_name(timeline, position, segment_bytes), position % segment_bytes, _PAGE_HEADER.size)
        if header and _PAGE_HEADER.unpack(header)[1] == position:
            return True
    return False


def _file_name(timeline: int, position: int, segment_bytes: int) -> str:
    return "{:08X}{:08X}{:08X}".format(timeline, *divmod(position // segment_bytes, (1 << 32) // segment_bytes))


class WalReader:
    """Reads on from a checkpoint. Feed it the file that `wanted()` names, until that has no more."""

    def __init__(self, control: bytes, segment_bytes: int) -> None:
        self._position, self._timeline, following = _CHECKPOINT.unpack_from(control)
        self._first_new = following & 0xFFFF_FFFF
        self._size = segment_bytes
        self._previous: int | None = None
        self._start, self._missing, self._record = 0, 0, b""
        """Of the record that is being read."""
        self._has_changed: dict[int, bool] = {}
        """For each open transaction that has touched a row."""
        self._writing: set[int] = set()
        """Those that have changed one, as far as they are sure to be open."""

    def wanted(self) -> str:
        return _file_name(self._timeline, self._position, self._size)

    def rewind(self) -> None:
        """Returns to the start of a record that was cut off, to read it from a later state of the files."""
        if self._missing:
            self._position, self._missing = self._start, 0

    def read(self, segment: bytes) -> Iterator[Commit]:
        base = self._position - self._position % self._size
        while (offset := self._position - base) < len(segment):
            if not offset % _PAGE:
                flags, address = _PAGE_HEADER.unpack_from(segment, offset)
                if address != self._position:
                    return
                self._missing *= flags & _CONTINUES  # else a crash cut the record off
                offset += 40 if flags & _LONG_HEADER else 24
            if not self._missing:
                if (length := int.from_bytes(segment[offset : offset + 4], sys.byteorder)) < _RECORD.size:
                    return
                self._start, self._missing, self._record = base + offset, length, b""
            taken = min(self._missing, _PAGE - offset % _PAGE)
            self._record += segment[offset : offset + min(taken, _ENOUGH - len(self._record))]
            if taken < self._missing:
                self._position, self._missing = base + offset + taken, self._missing - taken
                continue
            _, transaction, previous, kind, manager = _RECORD.unpack_from(self._record)
            if self._previous not in (None, previous):
                return
            self._position, self._missing, self._previous = (base + offset + taken + 7) & ~7, 0, self._start
            if manager == _HEAP or (manager == _HEAP2 and kind & 0x70 == _MULTI_INSERT):
                if not self._has_changed.get(transaction):
                    self._has_changed[transaction] = kind & 0x70 not in (_LOCK, _IN_PLACE) and not self._is_statistics()
                if self._has_changed[transaction]:
                    self._writing.add(transaction)
            elif manager == _TRANSACTION:
                yield from self._ended(transaction, kind)
            elif manager == _XLOG and kind & 0xF0 == _SHUTDOWN:  # as after a crash, which logs no aborts
                self._writing.clear()
            elif manager == _XLOG and kind & 0xF0 == _SWITCH:
                self._position = -(-self._position // self._size) * self._size

    def _is_statistics(self) -> bool:
        record, offset = self._record, _RECORD.size + 4
        if record[_RECORD.size + 1] & _HAS_IMAGE:
            flags = record[offset + 4]
            offset += 7 if flags & _HAS_HOLE and flags & _IS_COMPRESSED else 5
        return int.from_bytes(record[offset + 8 : offset + 12], sys.byteorder) in _STATISTICS

    def _ended(self, transaction: int, kind: int) -> Iterator[Commit]:
        # One without a logged row has written to an unlogged table. One that began earlier may have written anything.
        is_change = self._has_changed.pop(transaction, True) or (transaction - self._first_new) % (1 << 32) >= 1 << 31
        self._writing.discard(transaction)
        if kind & 0x70 not in (_COMMIT, _ABORT, _COMMIT_PREPARED):
            return
        data = _RECORD.size
        while self._record[data] not in (_SHORT_DATA, _LONG_DATA):  # a replication origin, or a parent, comes first
            data += 3 if self._record[data] == _ORIGIN else 5
        data += 2 if self._record[data] == _SHORT_DATA else 5
        (at,) = struct.unpack_from("=q", self._record, data)
        flags = struct.unpack_from("=I", self._record, data + 8)[0] if kind & _HAS_FLAGS else 0
        if flags & _HAS_SUBTRANSACTIONS:  # they are among the later ones
            self._writing = {other for other in self._writing if other < transaction}
        if kind & 0x70 != _ABORT:
            yield Commit(at + _EPOCH, is_change or bool(flags & _HAS_SUBTRANSACTIONS), not self._writing)
