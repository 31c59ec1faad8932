"""Caches chunks on the local disk, so that a mount need not fetch them from a remote server again.

An *entry* is a file with the chunks, in their stored form, that one block of one file has used. The server still says
which chunks a block consists of, and each cached chunk is verified against its hash. So an entry cannot be stale.

Entries are kept in a directory named by a *stamp*, which identifies the workspace's latest purge. When the stamp
changes, the older directories are removed, since they may hold purged content.
"""

import asyncio
import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from pgfs.config import MIB, Limits
from pgfs.errors import DamageError, PgfsError
from pgfs.model.blocks import BlockKey
from pgfs.model.branches import Branch
from pgfs.model.measurements import DiskCacheCounts
from pgfs.store.content import cache_files
from pgfs.store.content.ciphers import Cipher
from pgfs.store.pg.database import Database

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
    """Removes the entries from before the workspace's latest purge. It ignores a failure to remove them."""
    if os.path.exists(cache_files.top() / branch.workspace_key):
        with contextlib.suppress(OSError):
            await _drop_outdated(database, branch)


async def _drop_outdated(database: Database, branch: Branch) -> bytes | None:
    stamp = await _stamp(database, branch)
    await asyncio.to_thread(cache_files.drop, branch.workspace_key, None if stamp is None else _directory_name(stamp))
    return stamp


async def directory(database: Database, branch: Branch) -> Path:
    """The place for entries that are worked out from the workspace's content from now on. A purge removes it."""
    made = cache_files.create(branch.workspace_key, _directory_name(await _stamp(database, branch) or b""))
    await _drop_outdated(database, branch)
    return made


def add(entry: Path, content: bytes) -> None:
    limits = Limits.from_environment()
    limit, least_free = (limits.disk_cache_mib or DEFAULT_MIB) * MIB, limits.reserve_mib * MIB
    cache_files.add(entry.parent, {entry.name: content}, limit, least_free)


class DiskCache:
    """One mount's access to the cache. A thread writes the entries. If the cache fails, reads go to the server."""

    def __init__(self, branch: Branch, limit: int, least_free: int) -> None:
        self.counts = DiskCacheCounts()
        self._branch, self._limit, self._least_free = branch, limit, least_free
        self._directory: Path | None = None
        self._stamp: bytes | None = None
        self._waiting: dict[Path, dict[str, bytes]] = {}
        self._waiting_bytes = 0
        self._lock, self._woken, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._logged: set[type] = set()
        self._writer = threading.Thread(target=self._write, name="cache", daemon=True)
        self._writer.start()

    @classmethod
    def of(cls, database: Database, branch: Branch, limits: Limits) -> "DiskCache | None":
        """Returns None if the cache is off. Otherwise call open() next.

        It is off by default for the private server, whose data is on the same disk anyway.
        """
        mib = limits.disk_cache_mib
        if mib == 0 or (mib is None and database.dsn.private):
            return None
        # Leave ample room for the disk's reserve, and for the spool of a full write queue.
        least_free = (2 * limits.reserve_mib + _QUEUE_ON_DISK * limits.queue_mib) * MIB
        return cls(branch, (mib or DEFAULT_MIB) * MIB, least_free)

    async def open(self, database: Database) -> None:
        await self.follow(database, await _stamp(database, self._branch))

    async def follow(self, database: Database, stamp: bytes | None) -> None:
        """Switches to the stamp that the server has just returned, and removes the entries with other stamps."""
        if stamp is None or stamp == self._stamp:
            return
        self._stamp = self._directory = None
        try:
            directory = cache_files.create(self._branch.workspace_key, _directory_name(stamp))
            # Read the stamp again now that the directory exists. Any later purge finds the directory, and removes it.
            latest = await _drop_outdated(database, self._branch)
        except (OSError, PgfsError) as error:
            self.note_failure(error)
        else:
            if latest == stamp:
                self._stamp, self._directory = stamp, directory

    def read(self, key: BlockKey) -> Chunks:
        """The chunks in a block's entry. The caller must verify them."""
        if not self._directory:
            return {}
        try:
            with open(f"{self._directory}/{_entry_name(key)}", "rb", buffering=0) as file:
                os.utime(file.fileno())
                return _decode(file.readall())
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError) as error:
            self.note_failure(error)
            return {}

    def keep(self, stamp: bytes, key: BlockKey, chunks: Chunks) -> None:
        """Queues an entry for writing. It is dropped if too many are waiting, or if `stamp` is not the current one."""
        if stamp == self._stamp and self._directory and self._waiting_bytes < _WAITING_BYTES:
            entry = _encode(chunks)
            with self._lock:
                self._waiting.setdefault(self._directory, {})[_entry_name(key)] = entry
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
        with self._lock:
            waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        try:
            if (directory := self._directory) and directory in waiting:
                cache_files.add(directory, waiting[directory], self._limit, self._least_free)
            else:
                cache_files.give_way(self._limit, self._least_free)
        except FileNotFoundError:  # the directory was removed, as by a purge
            self._stamp = None
        except OSError as error:
            self.note_failure(error)

    def note_failure(self, error: Exception) -> None:
        self.counts.failures += 1
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.warning("the disk cache failed, so a read went to the server: %s", error)


class CacheLookup:
    """The cached chunks for the blocks of one read."""

    def __init__(self, cache: DiskCache, keys: Sequence[BlockKey]) -> None:
        self._cache, self._keys = cache, keys
        self._entries = [cache.read(key) for key in keys]
        self._chunks = {digest: data for entry in self._entries for digest, data in entry.items()}
        self._damaged: set[bytes] = set()

    def hashes(self) -> list[bytes]:
        return list(self._chunks)

    def take(self, needed: set[bytes], cipher: Cipher) -> Chunks:
        """Returns the needed chunks that are cached and intact, decoded."""
        counts, found = self._cache.counts, {}
        for digest in needed & self._chunks.keys():
            try:
                found[digest] = cipher.decode(digest, self._chunks[digest])
                counts.hit_bytes += len(self._chunks[digest])
            except DamageError as error:
                self._damaged.add(digest)
                self._cache.note_failure(error)
        counts.hits += len(found)
        counts.misses += len(needed) - len(found)
        return found

    def complete(self, stamp: bytes, fetched: Mapping[bytes, bytes | None], named: Iterable[tuple[int, bytes]]) -> None:
        """Adds the chunks that were fetched from the server to their blocks' entries.

        `named` has (index of the block in `keys`, hash) for each chunk that a block refers to.
        """
        if not (new := {digest: data for digest, data in fetched.items() if data is not None}):
            return
        self._cache.counts.fetched_bytes += sum(map(len, new.values()))
        available, wanted = self._chunks | new, defaultdict[int, Chunks](dict)
        for index, digest in named:
            if digest in available:
                wanted[index][digest] = available[digest]
        for index, entry in wanted.items():
            earlier, size = self._entries[index], sum(map(len, entry.values()))
            if entry.keys() - earlier.keys() or entry.keys() & self._damaged:
                for digest, data in earlier.items():  # another branch or an older version may need them
                    if digest not in entry and (size := size + len(data)) <= _ENTRY_BYTES:
                        entry[digest] = data
                self._cache.keep(stamp, self._keys[index], entry)


async def _stamp(database: Database, branch: Branch) -> bytes | None:
    """The workspace's current stamp, or None if the workspace is deleted."""
    stamp: bytes | None = await database.value(
        f"select {STAMP} from pgfs_data.workspace where id = $1 and uuid = $2 and deleted_at is null",
        branch.workspace_id,
        branch.workspace_uuid,
    )
    return stamp


def _directory_name(stamp: bytes) -> str:
    return stamp[:16].hex() or "unpurged"


def _entry_name(key: BlockKey) -> str:
    return "-".join(map(str, key))
