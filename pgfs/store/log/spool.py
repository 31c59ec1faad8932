"""The spool: a local file log to which a mount writes each operation before it acknowledges the operation.

docs/internals/storage.md has the format.
"""

import contextlib
import os
import re
import struct
import sys
import zlib
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import msgspec

from pgfs.model.operations import Operation
from pgfs.store.local_files import NewerFormatError
from pgfs.util.decoding import UNREADABLE

LABEL = "label.json"
MAGIC = b"pgfs spool 1\n"
_FIRST_LINE = re.compile(rb"pgfs spool [1-9][0-9]{0,3}\n")
_OPENING = struct.Struct(">q?")
OPENING_BYTES = len(MAGIC) + _OPENING.size + 4
_NAME = re.compile("[0-9]{20}")
_HEADER = struct.Struct(">III")
# A batch ends where its file does. Ending it between two writes makes extra chunks, so a file may grow more then.
_FILE_BYTES, _FILE_BYTES_WHILE_WRITING = 6 << 20, 8 << 20
_PADDING, _PADDING_BYTES = b"\xff", 256 << 10  # not zeros, which damage often leaves

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Operation).decode


class SpoolWriter:
    def __init__(self, directory: Path, head_at: int) -> None:
        self._directory = directory
        self._head_at, self._resumes = head_at, True
        self._descriptor: int | None = None
        self._length = self._padded = 0
        """Where the file's records end, and its padding."""
        self._files: tuple[int, ...] = ()
        """The first versions of the files that may hold uncommitted operations."""
        self._made = self._named = 0
        """How many files it has made, and how many of their names are on the disk."""

    def append(self, operation: Operation) -> int:
        """Writes the whole record, or raises OSError and writes nothing. Returns the record's size."""
        data = operation.data
        body = _encode(msgspec.structs.replace(operation, data=b"") if data else operation)
        header = _HEADER.pack(len(body), len(data), zlib.crc32(data, zlib.crc32(body)))
        if self._descriptor is None or self._length >= (_FILE_BYTES_WHILE_WRITING if data else _FILE_BYTES):
            self.close()
            path = self._directory / f"{operation.version:020}"
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            self._length = self._padded = 0
            self._files, self._made = (*self._files, operation.version), self._made + 1
        if self._length == 0:
            header = _opening(self._head_at, self._resumes) + header
        size = len(header) + len(body) + len(data)
        try:
            written = os.pwritev(self._descriptor, (header, body, data), self._length)
            while written < size:  # the next attempt names the cause
                written += os.pwrite(self._descriptor, (header + body + data)[written:], self._length + written)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._length)
            self._padded = 0
            raise
        self._length += size
        self._head_at, self._resumes = operation.at, False
        return size

    def note_durable(self, version: int) -> None:
        """Spares sync() the files that end at this version or earlier."""
        while len(self._files) > 1 and self._files[1] <= version + 1:
            self._files = self._files[1:]

    def pad(self) -> None:
        """Call before a small sync. The next ones then find their blocks allocated, which halves their time on ext4."""
        if self._descriptor is not None and self._padded <= self._length > 0:
            with contextlib.suppress(OSError):  # the next append reports a full disk
                self._padded = self._length + os.pwrite(self._descriptor, _PADDING * _PADDING_BYTES, self._length)

    def sync(self) -> None:
        """Puts the operations on the disk, with all that a replay needs to find them. One other thread may call it."""
        made = self._made
        for first in self._files:
            with contextlib.suppress(FileNotFoundError):  # it has been committed
                _sync(f"{self._directory}/{first:020}", os.fdatasync)
        if not self._named:
            for path in (self._directory / LABEL, *self._directory.parents[:3]):  # up to PGFS_HOME
                _sync(path, os.fsync)
        if made != self._named:
            _sync(self._directory, os.fsync)
            self._named = made

    def resume(self, head_at: int) -> None:
        """Call it when the whole spool is committed, and the next operation follows a version from elsewhere."""
        self.close()
        self._files = ()
        self._head_at, self._resumes = head_at, True

    def erase(self) -> None:
        """Deletes the spool's files. Call it when the whole spool is committed."""
        self.close()
        for file in self._directory.glob("[0-9]*"):
            file.unlink(missing_ok=True)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class SpoolReader:
    """Reads a spool's intact prefix, also while it grows."""

    def __init__(self, directory: Path, committed: int) -> None:
        """Skips the operations up to `committed`."""
        self._directory = directory
        self._last = committed
        self._file = 0
        self._offset = 0
        self._oldest = 0
        self._is_new = True

    def read(self, most: int = sys.maxsize, through: int = sys.maxsize) -> list[Operation]:
        """The next operations up to a version, from one file. Only a new reader skips another writer's versions."""
        if self._last >= through:
            return []
        try:
            if self._offset and (operations := self._read_on(most, through)):
                return operations
        except FileNotFoundError:  # a purge has erased it
            self._file = self._offset = 0
        while True:
            # Listed first: a file that has a successor by now is complete.
            files = self._files()
            if self._file not in files:
                if not files:
                    return []
                self._file = max((first for first in files if first <= self._last + 1), default=files[0])
                self._offset = 0
            if operations := self._read_on(most, through):
                return operations
            later = [first for first in files if first > self._file]
            follows = later and later[0] <= self._last + 1 and not self._left_in_file()
            if not (follows or (later and self._resumes_at(later[0]))):
                return []
            self._file, self._offset = later[0], 0

    def discard(self, committed: int) -> None:
        """Deletes the files whose operations are all committed, except the file that is being read."""
        present = self._file
        for first, following in pairwise(self._files() if self._oldest != present else ()):
            if first >= present or following > committed + 1:
                self._oldest = first
                return
            os.unlink(self._path(first))
        self._oldest = present

    def unread_bytes(self) -> int:
        """After the last read of a dead writer's spool, this is the size of its torn or damaged end."""
        files = self._files()
        later = sum(os.stat(self._path(first)).st_size for first in files if first > self._file)
        return later + (self._left_in_file() if self._file in files else 0)

    def _read_on(self, most: int, through: int) -> list[Operation]:
        content, position = self._rest_of_file(), 0
        if self._offset == 0:
            _require_known(self._directory, content)
            if not _opened(content):
                return []
            position = OPENING_BYTES
        operations: list[Operation] = []
        while len(operations) < most and self._last < through and (record := _parse(content, position)):
            operation, end = record
            if operation.version > self._last:
                follows = operation.version == self._last + 1 or self._resumes_at(operation.version)
                if not follows or operation.version < self._file:
                    break
                operations.append(operation)
                self._last, self._is_new = operation.version, False
            position = end
        self._offset += position
        return operations

    def _resumes_at(self, version: int) -> bool:
        if not self._is_new or not os.path.exists(self._path(version)):
            return False
        with open(self._path(version), "rb") as file:
            opening = _opened(file.read(OPENING_BYTES))
        return bool(opening and opening[1])

    def _rest_of_file(self) -> bytes:
        with open(self._path(self._file), "rb", buffering=0) as file:
            file.seek(self._offset)
            return file.readall()

    def _left_in_file(self) -> int:
        return len(self._rest_of_file().rstrip(_PADDING))

    def _files(self) -> list[int]:
        return _first_versions(self._directory)

    def _path(self, first: int) -> str:
        return f"{self._directory}/{first:020}"


def cut(directory: Path, last: int) -> None:
    """Removes the operations after a version. Nobody may be reading or writing the spool."""
    for first in reversed(_first_versions(directory)):
        path = directory / f"{first:020}"
        if first > last:
            path.unlink()
            continue
        content, position = path.read_bytes(), OPENING_BYTES
        while (record := _parse(content, position)) and record[0].version <= last:
            position = record[1]
        os.truncate(path, min(position, len(content)))
        return


def require_known(directory: Path) -> None:
    """Raises if a newer pgfs wrote the spool. Call it first: in a newer spool, only the files' first lines are
    readable.
    """
    for first in _first_versions(directory):
        with contextlib.suppress(FileNotFoundError), open(f"{directory}/{first:020}", "rb") as file:
            _require_known(directory, file.read(OPENING_BYTES))


def last_discarded(directory: Path) -> int:
    """The last version in the files that were discarded after their commit, or 0 if there is none."""
    with contextlib.suppress(FileNotFoundError):  # a purge erases them
        for oldest in _first_versions(directory)[:1]:
            with open(f"{directory}/{oldest:020}", "rb") as file:
                opening = _opened(file.read(OPENING_BYTES))
            if opening and not opening[1]:
                return oldest - 1
    return 0


def time_before(directory: Path, version: int) -> int:
    """For a version in the spool, the time of the previous version, as the spool's writer knew it."""
    first = max(first for first in _first_versions(directory) if first <= version)
    content = (directory / f"{first:020}").read_bytes()
    opening, position = _opened(content), OPENING_BYTES
    assert opening
    at = opening[0]
    while (record := _parse(content, position)) and record[0].version < version:
        at, position = record[0].at, record[1]
    return at


def _sync(path: Path | str, call: Callable[[int], None]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        call(descriptor)
    finally:
        os.close(descriptor)


def _first_versions(directory: Path) -> list[int]:
    return sorted(map(int, filter(_NAME.fullmatch, os.listdir(directory))))


def _require_known(directory: Path, content: bytes) -> None:
    if (line := _FIRST_LINE.match(content)) and line[0] != MAGIC:
        raise NewerFormatError(directory)


def _opening(follows_at: int, resumes: bool) -> bytes:
    fields = _OPENING.pack(follows_at, resumes)
    return MAGIC + fields + zlib.crc32(fields).to_bytes(4)


def _opened(content: bytes) -> tuple[int, bool] | None:
    if len(content) < OPENING_BYTES:
        return None
    follows_at, resumes = _OPENING.unpack_from(content, len(MAGIC))
    return (follows_at, resumes) if content.startswith(_opening(follows_at, resumes)) else None


def _parse(content: bytes, position: int) -> tuple[Operation, int] | None:
    body = position + _HEADER.size
    if body > len(content):
        return None
    body_length, data_length, checksum = _HEADER.unpack_from(content, position)
    data, end = body + body_length, body + body_length + data_length
    if not body_length or end > len(content) or zlib.crc32(memoryview(content)[body:end]) != checksum:
        return None
    try:
        operation = _decode(memoryview(content)[body:data])
    except UNREADABLE:  # the checksum does not cover where the two parts meet
        return None
    operation.data = memoryview(content)[data:end] if data_length else b""  # type: ignore[assignment]  # no copy
    return operation, end
