"""A mount's use of the chunk cache on local disk, which all mounts of this machine share.

An entry holds the chunks, as they are stored, that one block of one file has had. It is only an offer: the server
still says which chunks a block consists of, and each is verified against its hash. So no entry is ever stale.

Entries are kept under a stamp, which names the workspace's latest purge.
"""

import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path

import msgspec

from pgfs.config import MIB, Limits
from pgfs.errors import PgfsError
from pgfs.model.measurements import DiskCacheCounts
from pgfs.model.reports import Branch
from pgfs.store import cache_files
from pgfs.store.database import Database

log = logging.getLogger(__name__)

Chunks = dict[bytes, bytes]
"""By hash."""

STAMP = """
    coalesce((select chain from pgfs_data.seal where workspace = $1 and kind = 'purge' order by id desc limit 1), '')
"""
DEFAULT_MIB = 2048
_ENTRY_BYTES, _WAITING_BYTES = 2 * MIB, 32 * MIB
_WAITING_OVERHEAD = 512
_QUEUE_ON_DISK = 3
_GATHERING_SECONDS, _WATCH_SECONDS, _CLOSING_SECONDS = 0.02, 2, 2
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Chunks).decode


async def drop_outdated(database: Database, branch: Branch) -> None:
    """Removes what this machine cached before the workspace's latest purge."""
    if os.path.exists(cache_files.top() / branch.workspace_key):
        stamp = await _stamp(database, branch)
        drop(branch, None if stamp is None else _spelled(stamp))


def drop(branch: Branch, but: str | None = None) -> None:
    try:
        cache_files.drop(branch.workspace_key, but)
    except OSError as error:
        raise PgfsError(
            f"Cannot remove the cached content of {branch.workspace}: {error.strerror}.", f"remove {cache_files.top()}"
        ) from None


class DiskCache:
    def __init__(self, branch: Branch, limit: int, least_free: int) -> None:
        self.counts = DiskCacheCounts()
        self._branch, self._limit, self._least_free = branch, limit, least_free
        self._directory: Path | None = None
        self._stamp: bytes | None = None
        self._waiting: dict[Path, bytes] = {}
        self._waiting_bytes = 0
        self._turn, self._woken, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._complaint: str | None = None
        self._writer = threading.Thread(target=self._write, name="cache", daemon=True)
        self._writer.start()

    @classmethod
    async def open(cls, database: Database, branch: Branch, limits: Limits) -> "DiskCache | None":
        """None if it is off, as it is by default for the private server, which has the same disk."""
        mib = limits.disk_cache_mib
        if mib == 0 or (mib is None and database.dsn.private):
            return None
        # Well clear of the spool's reserve, and of what a full queue is promised.
        least_free = (2 * limits.reserve_mib + _QUEUE_ON_DISK * limits.queue_mib) * MIB
        cache = cls(branch, (mib or DEFAULT_MIB) * MIB, least_free)
        await cache.follow(database, await _stamp(database, branch))
        return cache

    async def follow(self, database: Database, stamp: bytes | None) -> None:
        """Moves to the stamp that the server has just given, and removes what has another."""
        if stamp is None or stamp == self._stamp:
            return
        self._stamp = self._directory = None
        try:
            directory = cache_files.create(self._branch.workspace_key, _spelled(stamp))
            # A purge that this second look misses will find the directory, and remove it.
            latest = await _stamp(database, self._branch)
            cache_files.drop(self._branch.workspace_key, None if latest is None else _spelled(latest))
        except (OSError, PgfsError) as error:
            self._complain(error)
        else:
            if latest == stamp:
                self._stamp, self._directory = stamp, directory

    def offer(self, key: tuple[int, ...]) -> Chunks:
        """Not verified."""
        if not self._directory:
            return {}
        try:
            with open(self._directory / _name(key), "rb", buffering=0) as file:
                os.utime(file.fileno())
                return _decode(file.readall())
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError) as error:
            self._complain(error)
            return {}

    def keep(self, stamp: bytes, key: tuple[int, ...], needed: Chunks, others: Mapping[bytes, bytes]) -> None:
        """In the background, unless the disk is behind. `others` stay while there is room: a fork may need them."""
        if stamp != self._stamp or not self._directory or self._waiting_bytes > _WAITING_BYTES:
            return
        kept, size = dict(needed), sum(map(len, needed.values()))
        for digest, data in others.items():
            if digest not in kept and (size := size + len(data)) <= _ENTRY_BYTES:
                kept[digest] = data
        entry = _encode(kept)
        with self._turn:
            self._waiting[self._directory / _name(key)] = entry
            self._waiting_bytes += len(entry) + _WAITING_OVERHEAD
        self._woken.set()

    def close(self) -> None:
        self._closed.set()
        self._woken.set()
        self._writer.join(_CLOSING_SECONDS)

    def _write(self) -> None:
        while not self._closed.is_set():
            if self._woken.wait(_WATCH_SECONDS):
                self._closed.wait(_GATHERING_SECONDS)
                self._woken.clear()
            self._write_waiting()
        self._write_waiting()

    def _write_waiting(self) -> None:
        with self._turn:
            waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        try:
            if current := {path: entry for path, entry in waiting.items() if path.parent == self._directory}:
                cache_files.add(current, self._limit, self._least_free)
            else:
                cache_files.give_way(self._limit, self._least_free)
        except FileNotFoundError:  # dropped
            self._stamp = None
        except OSError as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        self.counts.failures += 1
        complaint = getattr(error, "strerror", None) or type(error).__name__
        if complaint != self._complaint:
            log.warning("the disk cache failed, so reads go to the server: %s", error)
        self._complaint = complaint


async def _stamp(database: Database, branch: Branch) -> bytes | None:
    """None if the workspace is gone."""
    stamp: bytes | None = await database.value(
        f"select {STAMP} from pgfs_data.workspace where id = $1", branch.workspace_id
    )
    return stamp


def _spelled(stamp: bytes) -> str:
    return stamp[:16].hex() or "unpurged"


def _name(key: tuple[int, ...]) -> str:
    return "-".join(map(str, key))
