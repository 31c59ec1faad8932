"""Keeps init, import and backup restore from filling the private server's disk, by the same limit as a mount."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from pgfs import config
from pgfs.api.connection import ServerConnection
from pgfs.errors import DiskLimitError, PgfsError
from pgfs.model.paths import PathLike
from pgfs.store import unused_chunks, vacuum
from pgfs.store.content import chunks
from pgfs.store.content.ciphers import Buffer
from pgfs.store.content.zstandard import zstd
from pgfs.store.private_server.disk_space import ELSEWHERE, HomeDisk, on_disk
from pgfs.transfer import directory_reader
from pgfs.util import sizes

Source = PathLike | IO[bytes]

_CHUNK_ROW_BYTES, _LEAST_COMPRESSED = 200, 2000
_LIKE_LZ4 = -1  # the zstd level that compresses about as well as PostgreSQL's lz4
_MOST_EXPANSION = 100  # for a usual compressed archive; admit() stops one that expands more


class SizeEstimate:
    """Estimates the disk space that content will take, after deduplication and compression. Threads may share it."""

    def __init__(self, connection: ServerConnection, workspace: int | None = None) -> None:
        self._connection, self._workspace = connection, workspace
        self._seen: set[bytes] = set()
        self._lock = threading.Lock()
        self._content = 0

    def add(self, offered: Mapping[bytes, Buffer], go_to_bucket: bool = False) -> None:
        with self._lock:
            new = offered.keys() - self._seen
            self._seen |= new
            if new and self._workspace is not None:
                new = self._connection.call(chunks.lacking(self._connection.database, self._workspace, new))
            self._content += len(new) * _CHUNK_ROW_BYTES
            self._content += 0 if go_to_bucket else sum(_compressed(offered[digest]) for digest in new)

    def size(self, operations: int) -> int:
        return on_disk(self._content, operations)


class DiskLimit:
    """The limit for one command. It allows everything on a server other than the private one."""

    def __init__(self, connection: ServerConnection, action: str) -> None:
        self._connection, self.action = connection, action
        self._disk = HomeDisk() if connection.server is None else None
        self._usable = self._disk.usable_now() if self._disk else 0

    @property
    def applies(self) -> bool:
        return self._disk is not None

    def require(self, size: int) -> None:
        if self._disk:
            self._disk.require(size, self.action)

    def check(self, sources: Sequence[Source], measure: Callable[[], object]) -> None:
        """Unless the sources surely fit or are streams, calls `measure`, which reads them and calls require()."""
        bounds = [_upper_bound(source, self._usable // len(sources)) for source in sources] if self._disk else [None]
        if None not in bounds and sum(filter(None, bounds)) > self._usable:
            starts = [(source, source.tell()) for source in sources if not isinstance(source, str | os.PathLike)]
            measure()
            for stream, start in starts:
                stream.seek(start)

    def admit(self, size: int) -> None:
        """Call this before storing each part: an estimate may be too low, and other programs use the disk too."""
        if not self._disk or size <= self._disk.usable_now():
            return
        self._connection.call(self._connection.database.fetch("checkpoint"))  # this may shrink the write-ahead log
        if size > self._disk.usable_now():
            raise DiskLimitError(
                f"{self.action} needs more than the {sizes.spell(self._usable)} that can be used in {config.home()}.",
                f"free room {ELSEWHERE}",
            )

    @contextlib.contextmanager
    def cleaning_up(self, workspace: int | None = None) -> Iterator[None]:
        """If the block reaches the limit, frees the space of the content that it had stored until then."""
        try:
            yield
        except DiskLimitError:
            if self._disk and (freed := self._usable - self._disk.usable_now()) > config.MIB:
                call, database = self._connection.call, self._connection.database
                with contextlib.suppress(PgfsError):  # the next gc does it
                    if workspace is not None:
                        call(unused_chunks.sweep(database, workspace, lambda *_: None))
                    call(vacuum.reclaim(database, is_forced=False, freed=freed))
            raise


def _compressed(data: Buffer) -> int:
    """PostgreSQL leaves small values as they are."""
    return len(data) if len(data) < _LEAST_COMPRESSED else min(len(zstd.compress(data, _LIKE_LZ4)), len(data))


def _upper_bound(source: Source, enough: int) -> int | None:
    """The most space that the source can need. None for a stream that cannot be read twice.

    A directory is not walked if it is on the database's own disk, and all that this disk holds needs only `enough`.
    """
    try:
        found = os.stat(source) if isinstance(source, str | os.PathLike) else os.fstat(source.fileno())
    except (OSError, AttributeError):
        return None
    if stat.S_ISDIR(found.st_mode) and isinstance(source, str | os.PathLike):
        disk = os.statvfs(source)
        whole = on_disk((disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree)
        if whole <= enough and found.st_dev == config.home().stat().st_dev:
            return whole
        stamps = directory_reader.fingerprints_of(Path(source)).values()
        return on_disk(sum(stamp.size for stamp in stamps if stat.S_ISREG(stamp.mode)), len(stamps))
    return found.st_size * _MOST_EXPANSION if stat.S_ISREG(found.st_mode) else None
