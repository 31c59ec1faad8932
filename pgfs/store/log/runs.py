"""Joins operations into runs, each of which is one row of the table `operation`.

schema/0019_log_interface.sql describes a run's column `earlier`, and has the only code that unpacks it.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from pgfs.model.clock import as_datetime

VERSION, AT = 2, 3
_SIZE, _MODE, _KIND, _CHANGE = 7, 8, 9, 10
_shared = itemgetter(1, 4, 5, 6, 11, 12, 13, 14, 15, 16, 17, 18)
_rare = itemgetter(5, 12, 15, 16, 17, 18)
_NOTHING_RARE = (None,) * 6
_KINDS = (
    "create", "mkdir", "mknod", "symlink", "link", "unlink", "write", "truncate", "close", "flush", "chmod", "chown",
    "utimes", "setxattr", "removexattr",
)  # fmt: skip
_CODES = {kind: code for code, kind in enumerate(_KINDS, 1)}
_MOST_EARLIER = 200  # so that a row stays below the 2 kB at which PostgreSQL compresses it

Row = tuple[Any, ...]


def joined(newest_first: Iterable[Row]) -> list[Row]:
    """Takes a `pgfs_data.log_row` for each operation, with its time in µs. Returns the table's rows, oldest first."""
    runs: list[tuple[Row, list[int]]] = []
    last: Row = ()
    shared: Row | None = None
    earlier: list[int] = []
    for row in newest_first:
        if _shared(row) == shared and (bits := _packed(row, last, len(earlier) + 1)):
            earlier.append(bits)
        else:
            last, earlier = row, []
            shared = _shared(row) if _rare(row) == _NOTHING_RARE else None
            runs.append((last, earlier))
    return [(*row[:AT], as_datetime(row[AT]), *row[AT + 1 :], packed or None) for row, packed in reversed(runs)]


def _packed(row: Row, last: Row, back: int) -> int | None:
    """None if the operation cannot be that many places before the last of a run."""
    code = _CODES.get(row[_KIND])
    if not code or row[_CHANGE] or back > _MOST_EARLIER or row[VERSION] + back != last[VERSION]:
        return None
    mode, time, size = row[_MODE] ^ last[_MODE], last[AT] - row[AT], row[_SIZE] ^ last[_SIZE]
    if mode >> 12 or time >> 22 or size >> 25:
        return None
    bits: int = code | mode << 4 | time << 16 | size << 38
    return bits


def count(rows: Iterable[Any]) -> int:
    """The number of operations in rows of the table."""
    return sum(1 + len(row[-1] or ()) for row in rows)


def hashed(row: Row) -> Row:
    """What digests and seals cover of a row. A run of one has no `earlier`, so format 1's hashes hold."""
    return row[1:] if row[-1] is not None else row[1:-1]
