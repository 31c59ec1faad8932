"""Joins operations into runs, each of which is one row of the table `operation`.

schema/0019_log_interface.sql describes a run's column `earlier`, and has the only code that unpacks it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pgfs.model.operations import Operation

_KINDS = (
    "create", "mkdir", "mknod", "symlink", "link", "unlink", "write", "truncate", "close", "flush", "chmod", "chown",
    "utimes", "setxattr", "removexattr",
)  # fmt: skip
_CODES = {kind: code for code, kind in enumerate(_KINDS, 1)}
_NOTHING_RARE = (None,) * 6
_MOST_EARLIER = 200  # so that a row stays below the 2 kB at which PostgreSQL compresses it


def joined(operations: Sequence[Operation]) -> list[tuple[Operation, list[int] | None]]:
    """The last operation and the `earlier` of each run. Operations and runs are in the order of their versions."""
    runs: list[tuple[Operation, list[int] | None]] = []
    end = len(operations)
    while end:
        earlier = _earlier(operations, end - 1)
        runs.append((operations[end - 1], earlier or None))
        end -= 1 + len(earlier)
    return runs[::-1]


def _earlier(operations: Sequence[Operation], index: int) -> list[int]:
    """Packs as many of the operations before this one as fit into its row."""
    last = operations[index]
    earlier: list[int] = []
    if not _is_plain(last):
        return earlier
    inode, path, caller, final = last.inode, last.path, last.caller, last.attributes
    for back in range(1, min(index, _MOST_EARLIER) + 1):
        op = operations[index - back]
        code = _CODES.get(op.kind)
        if op.inode != inode or not code or op.change or op.path != path or op.caller != caller or not _is_plain(op):
            break
        mode, time, size = op.attributes.mode ^ final.mode, last.at - op.at, op.attributes.size ^ final.size
        if op.version + back != last.version or mode >> 12 or time >> 22 or size >> 25:
            break
        earlier.append(code | mode << 4 | time << 16 | size << 38)
    return earlier


def _is_plain(op: Operation) -> bool:
    return (op.replaced, op.old_path, op.span, op.source, op.origin, op.detail) == _NOTHING_RARE


def count(rows: Iterable[Any]) -> int:
    """The number of operations in rows of the table."""
    return sum(1 + len(row[-1] or ()) for row in rows)


def hashed(row: tuple[Any, ...]) -> tuple[Any, ...]:
    """What digests and seals cover of a row. A run of one has no `earlier`, so format 1's hashes hold."""
    return row[1:] if row[-1] is not None else row[1:-1]
