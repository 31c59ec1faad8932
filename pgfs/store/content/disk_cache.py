"""A mount's use of the chunk cache on local disk, which all mounts of this machine share.

An entry holds the chunks, as they are stored, that one block of one file has had. It is only an offer: the server
still says which chunks a block consists of, and each is verified against its hash. So no entry is ever stale.

Entries are kept under a stamp, which names the workspace's latest purge.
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
from pgfs.model.measurements import DiskCacheCounts
from pgfs.model.reports import Branch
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
    """Removes what this machine cached before the workspace's latest purge, as far as it can."""
    if os.path.exists(cache_files.top() / branch.workspace_key):
        with contextlib.suppress(OSError):
            await _drop_outdated(database, branch)


async def _drop_outdated(database: Database, branch: Branch) -> bytes | None:
    stamp = await _stamp(database, branch)
    await asyncio.to_thread(cache_files.drop, branch.workspace_key, None if stamp is None else _spelled(stamp))
    return stamp


class DiskCache:
    def __init__(self, branch: Branch, limit: int, least_free: int) -> None:
        self.counts = DiskCacheCounts()
        self._branch, self._limit, self._least_free = branch, limit, least_free
        self._directory: Path | None = None
        self._stamp: bytes | None = None
        self._waiting: dict[Path, dict[str, bytes]] = {}
        self._waiting_bytes = 0
        self._turn, self._woken, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._logged: set[type] = set()
        self._writer = threading.Thread(target=self._write, name="cache", daemon=True)
        self._writer.start()

    @classmethod
    def of(cls, database: Database, branch: Branch, limits: Limits) -> "DiskCache | None":
        """None if it is off, as it is by default for the private server, which has the same disk. Open it next."""
        mib = limits.disk_cache_mib
        if mib == 0 or (mib is None and database.dsn.private):
            return None
        # Well clear of the spool's reserve, and of what a full queue is promised.
        least_free = (2 * limits.reserve_mib + _QUEUE_ON_DISK * limits.queue_mib) * MIB
        return cls(branch, (mib or DEFAULT_MIB) * MIB, least_free)

    async def open(self, database: Database) -> None:
        await self.follow(database, await _stamp(database, self._branch))

    async def follow(self, database: Database, stamp: bytes | None) -> None:
        """Moves to the stamp that the server has just given, and removes what has another."""
        if stamp is None or stamp == self._stamp:
            return
        self._stamp = self._directory = None
        try:
            directory = cache_files.create(self._branch.workspace_key, _spelled(stamp))
            # A purge that this second look misses will find the directory, and remove it.
            latest = await _drop_outdated(database, self._branch)
        except (OSError, PgfsError) as error:
            self.note_failure(error)
        else:
            if latest == stamp:
                self._stamp, self._directory = stamp, directory

    def read(self, key: BlockKey) -> Chunks:
        """Not verified."""
        if not self._directory:
            return {}
        try:
            with open(f"{self._directory}/{_name(key)}", "rb", buffering=0) as file:
                os.utime(file.fileno())
                return _decode(file.readall())
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError) as error:
            self.note_failure(error)
            return {}

    def keep(self, stamp: bytes, key: BlockKey, chunks: Chunks) -> None:
        """In the background, or not at all if the disk is behind."""
        if stamp == self._stamp and self._directory and self._waiting_bytes < _WAITING_BYTES:
            entry = _encode(chunks)
            with self._turn:
                self._waiting.setdefault(self._directory, {})[_name(key)] = entry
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
            if (directory := self._directory) and directory in waiting:
                cache_files.add(directory, waiting[directory], self._limit, self._least_free)
            else:
                cache_files.give_way(self._limit, self._least_free)
        except FileNotFoundError:  # it was dropped
            self._stamp = None
        except OSError as error:
            self.note_failure(error)

    def note_failure(self, error: Exception) -> None:
        self.counts.failures += 1
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.warning("the disk cache failed, so a read went to the server: %s", error)


class Offer:
    """What the cache has for the blocks of one read."""

    def __init__(self, cache: DiskCache, keys: Sequence[BlockKey]) -> None:
        self._cache, self._keys = cache, keys
        self._entries = [cache.read(key) for key in keys]
        self._chunks = {digest: data for entry in self._entries for digest, data in entry.items()}
        self._damaged: set[bytes] = set()

    def hashes(self) -> list[bytes]:
        return list(self._chunks)

    def take(self, needed: set[bytes], cipher: Cipher) -> Chunks:
        """Decoded and verified."""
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
        """Keeps what was fetched. `named` has the chunks of each block, after the block's place among the keys."""
        if not (new := {digest: data for digest, data in fetched.items() if data is not None}):
            return
        self._cache.counts.fetched_bytes += sum(map(len, new.values()))
        at_hand, wanted = self._chunks | new, defaultdict[int, Chunks](dict)
        for index, digest in named:
            if digest in at_hand:
                wanted[index][digest] = at_hand[digest]
        for index, entry in wanted.items():
            earlier, size = self._entries[index], sum(map(len, entry.values()))
            if entry.keys() - earlier.keys() or entry.keys() & self._damaged:
                for digest, data in earlier.items():  # a fork, or the past, may need them
                    if digest not in entry and (size := size + len(data)) <= _ENTRY_BYTES:
                        entry[digest] = data
                self._cache.keep(stamp, self._keys[index], entry)


async def _stamp(database: Database, branch: Branch) -> bytes | None:
    """None if the workspace is deleted."""
    stamp: bytes | None = await database.value(
        f"select {STAMP} from pgfs_data.workspace where id = $1 and uuid = $2 and deleted_at is null",
        branch.workspace_id,
        branch.workspace_uuid,
    )
    return stamp


def _spelled(stamp: bytes) -> str:
    return stamp[:16].hex() or "unpurged"


def _name(key: BlockKey) -> str:
    return "-".join(map(str, key))
