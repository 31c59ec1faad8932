"""The state that the next daemon needs to take over this mount: the kernel's inodes, open files and running steps.

The log is in shared memory that the holder process keeps open. It has a snapshot of some tables, and then the changes
to them. A request that must not be applied twice is named in it first. If the daemon dies and the kernel never got the
answer, the next daemon withdraws that request's changes and runs it again. docs/internals/architecture.md has more.
"""

import math
import mmap
import os
import struct
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from pgfs.errors import PgfsError
from pgfs.util import memory_files

FORMAT = 1
"""Raise it when a table or its rows change in a way that the last release's rows do not fit."""

T = TypeVar("T")
Request = tuple[int, int, int]
"""Identifies a request of the kernel: see fuse/raw_requests.py."""

_ANSWERED, _IN_DOUBT, _WITHDRAWN = range(3)  # in the first byte; the format is in the second
_INTENT, _INTENT_AT = struct.Struct("=4Q"), 8  # the request, and where its record would begin
_RECORD = struct.Struct("=?Q")  # whether it is whole, and its length
_FIRST_RECORD = _INTENT_AT + _INTENT.size
_FEWEST_BYTES = 2 << 20

_Rows = dict[int, msgspec.Raw]
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[int, int, dict[str, _Rows]]).decode


class RecoveryTable(dict[int, T]):
    """Call touch() with the key of each row that is added, changed or removed."""

    __slots__ = ("touch", "touched")

    def __init__(self) -> None:
        self.touched: set[int] = set()
        self.touch = self.touched.add

    def put(self, key: int, row: T) -> None:
        self[key] = row
        self.touch(key)

    def remove(self, key: int) -> T | None:
        self.touch(key)
        return self.pop(key, None)


class HasHead(Protocol):
    head: int
    head_at: int


class Recovered(NamedTuple):
    head: int
    head_at: int
    """Of the tree that the kernel has been shown."""
    tables: dict[str, _Rows]
    is_withdrawn: bool
    """The spool's operations after `head` belong to a request that will come again."""


def recover(descriptor: int, is_unanswered: Callable[[Request], bool | None]) -> Recovered:
    """`is_unanswered` gives None if the kernel cannot tell. The request then stands, and the kernel gets notices."""
    with mmap.mmap(descriptor, 0) as memory:
        if memory[1] != FORMAT:
            raise PgfsError("The last daemon was of a release that this one cannot follow.", "pgfs mount --all")
        opcode, subject, detail, doubtful_from = _INTENT.unpack_from(memory, _INTENT_AT)
        if memory[0] == _IN_DOUBT and (verdict := is_unanswered((opcode, subject, detail))) is not None:
            memory[0] = _WITHDRAWN if verdict else _ANSWERED  # the kernel can be asked only once
        outcome, position, shown, tables = memory[0], _FIRST_RECORD, (0, 0), dict[str, _Rows]()
        while position + _RECORD.size <= len(memory) and memory[position]:
            is_doubtful = outcome != _ANSWERED and position >= doubtful_from
            if is_doubtful and outcome == _WITHDRAWN:
                break
            start = position + _RECORD.size
            position = start + _RECORD.unpack_from(memory, position)[1]
            head, head_at, changes = _decode(memory[start:position])
            for name, rows in changes.items():
                tables.setdefault(name, {}).update(rows)
            if not is_doubtful:
                shown = head, head_at
        return Recovered(*shown, tables, outcome == _WITHDRAWN)


class RecoveryLog:
    def __init__(self, queue: HasHead, inherited: dict[str, _Rows], keep: Callable[[int], None]) -> None:
        """`keep` is given each new file's descriptor. Call rewrite() before the first request."""
        self._queue, self._head, self._keep = queue, queue.head, keep
        self._inherited = inherited
        self._tables: dict[str, RecoveryTable[Any]] = {}
        self._touched: list[set[int]] = []
        self._memory: mmap.mmap | None = None
        self._end, self._limit = 0, math.inf
        self.is_in_doubt = False
        """Between begin() and end(). What is logged meanwhile must not be committed yet."""
        self.postponed: list[Callable[[], None]] = []
        """Called by end()."""

    def table(self, name: str, row: Any) -> RecoveryTable[Any]:
        """With the rows, of this type, that the last daemon left."""
        table = self._tables[name] = RecoveryTable[Any]()
        self._touched.append(table.touched)
        if rows := self._inherited.pop(name, None):
            decoded = msgspec.msgpack.decode(_encode(rows), type=dict[int, row | None])
            table.update({key: each for key, each in decoded.items() if each is not None})
        return table

    def begin(self, request: Request) -> None:
        """Nothing else may run until it is answered, or until end()."""
        if self.is_in_doubt or any(self._touched) or self._queue.head != self._head:
            self.save()
        if self._end > self._limit:
            self.compact()
        assert self._memory
        _INTENT.pack_into(self._memory, _INTENT_AT, *request, self._end)
        self._memory[0], self.is_in_doubt = _IN_DOUBT, True

    def end(self) -> None:
        """The request has been answered, or has to wait."""
        if self.is_in_doubt:
            assert self._memory
            self._memory[0], self.is_in_doubt = _ANSWERED, False
            while self.postponed:
                self.postponed.pop(0)()

    def save(self) -> None:
        """For changes that are no part of a request."""
        self.end()
        self.flush()

    def flush(self) -> None:
        """Call before each answer."""
        if any(self._touched) or self._queue.head != self._head:
            changes: dict[str, dict[int, object]] = {}
            for name, table in compress(self._tables.items(), self._touched):
                rows = changes[name] = {}
                while table.touched:
                    key = table.touched.pop()
                    rows[key] = table.get(key)
            assert self._memory
            self._head = self._queue.head
            self._end = _write(self._memory, self._end, _encode((self._head, self._queue.head_at, changes)))
            if self._end > self._limit and not self.is_in_doubt:
                self.compact()

    def rewrite(self) -> None:
        """Starts a new file with a snapshot of the tables, which drops all older rows."""
        self.end()
        snapshot = _encode((self._queue.head, self._queue.head_at, self._inherited | self._tables))
        limit = len(snapshot) + max(len(snapshot) // 2, _FEWEST_BYTES)
        descriptor = memory_files.create(b"recovery log")
        try:
            os.ftruncate(descriptor, limit + _FEWEST_BYTES)
            memory = mmap.mmap(descriptor, 0)
            memory[1] = FORMAT
            end = _write(memory, _FIRST_RECORD, snapshot)
            self._keep(descriptor)
        finally:
            os.close(descriptor)
        if self._memory:
            self._memory.close()
        self._memory, self._end, self._limit, self._head = memory, end, limit, self._queue.head
        for touched in self._touched:
            touched.clear()

    def compact(self) -> None:
        """As rewrite(), if that is possible now."""
        try:
            self.rewrite()
        except OSError:  # no descriptor is left, so this file grows for a while
            self._limit = math.inf
            self.flush()
            self._limit = self._end + _FEWEST_BYTES


def _write(memory: mmap.mmap, position: int, record: bytes) -> int:
    """Writes the record's first byte last, so that after a kill the record is either whole or absent."""
    end = position + _RECORD.size + len(record)
    if end > len(memory):
        memory.resize(end + _FEWEST_BYTES)
    memory[position:end] = _RECORD.pack(False, len(record)) + record
    memory[position] = True
    return end
