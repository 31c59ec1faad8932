"""Describes an edited chunk as a *patch*: ranges of a similar chunk, its *base*, and the bytes that are new.

An edit seldom changes both ends of a chunk. So a writer recognises the earlier version of a chunk by its first or its
last bytes, however the program saved the file. A base is never a patch itself, so a read needs at most two rows.
Patches on one base grow with each edit, until a chunk is stored whole again and becomes the next base.

Only SQL applies patches, in pgfs_data.patched. The server verifies each against the whole chunk, which is always sent.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pgfs.errors import PgfsError
from pgfs.store.content import chunks
from pgfs.store.content.ciphers import Buffer
from pgfs.store.pg.database import Database

LARGEST_PATCH = 1900
"""With this size, whole chunks and patches take about equal room when edits are of one line."""
_SMALLEST_CHUNK = 2048
_END_BYTES, _PROBE_BYTES, _NUMBER_BYTES = 64, 24, 3
_LEAST_VARIETY = 8
"""An end with fewer different bytes is padding, which unrelated chunks share."""
_REMEMBERED_ENDS = 20_000


class Patch(NamedTuple):
    base: bytes
    data: bytes


class Patcher:
    """Finds the patches for one writer's chunks. What it remembers is only a guess at what the database has."""

    def __init__(self, database: Database, workspace: int) -> None:
        self._database = database
        self._workspace = workspace
        self._recent: dict[int, bytes] = {}
        """By the hash of a chunk's first or last bytes, the latest chunk that had them."""
        self._older: dict[int, bytes] = {}

    async def patches(self, written: Mapping[bytes, Buffer]) -> dict[bytes, Patch]:
        """The patches for those of the chunks that are new and resemble an earlier one. Pass them in written order."""
        similar = {digest: others for digest, data in written.items() if (others := self._note(digest, data))}
        if not similar:
            return {}
        try:
            new = await chunks.lacking(self._database, self._workspace, similar)
            bases = await self._stored_bases({other for digest in new for other in similar[digest]})
        except PgfsError:
            return {}  # damaged old content must not block new writes
        found: dict[bytes, Patch] = {}
        for digest in filter(new.__contains__, similar):
            for other in similar[digest]:
                if other not in bases and other in written:
                    bases[other] = other, bytes(written[other])
                if other in bases and (patch := difference(bases[other][1], bytes(written[digest]))):
                    found[digest], bases[digest] = Patch(bases[other][0], patch), bases[other]
                    break
        return found

    def _note(self, digest: bytes, data: Buffer) -> list[bytes]:
        """Remembers a chunk, and returns the other chunks that last had one of its ends."""
        others: list[bytes] = []
        if len(data) >= _SMALLEST_CHUNK:
            if len(self._recent) > _REMEMBERED_ENDS:
                self._older, self._recent = self._recent, {}
            for end in (bytes(data[:_END_BYTES]), bytes(data[-_END_BYTES:])):
                other = self._recent.get(key := hash(end)) or self._older.get(key)
                self._recent[key] = digest
                if other and other != digest and other not in others and len(set(end)) >= _LEAST_VARIETY:
                    others.append(other)
        return others

    async def _stored_bases(self, hashes: set[bytes]) -> dict[bytes, tuple[bytes, bytes]]:
        """For each of the chunks that is in a row, the hash and the data of its base, or its own if it has none."""
        if not hashes:
            return {}
        rows = await self._database.fetch(
            """
            select wanted, b.hash, b.data from unnest($2::bytea[]) wanted,
                lateral (select coalesce(base, hash) from pgfs_data.chunk
                         where workspace = $1 and hash = wanted offset 0) c(base),
                lateral (select hash, data from pgfs_data.chunk where workspace = $1 and hash = c.base offset 0) b
            where b.data is not null
            """,
            self._workspace, list(hashes),
        )  # fmt: skip
        return {row[0]: (row[1], row[2]) for row in rows}


def difference(base: bytes, new: bytes) -> bytes | None:
    """The patch that makes `new` from `base`, or None if it would save too little."""
    room = min(len(new) // 4, LARGEST_PATCH) - 3 * _NUMBER_BYTES
    parts: list[bytes | tuple[int, int]] = []
    done = position = expected = 0
    while position + _PROBE_BYTES <= len(new):
        probe = new[position : position + _PROBE_BYTES]
        if (at := base.find(probe, expected)) < 0 and (at := base.rfind(probe, 0, expected + _PROBE_BYTES)) < 0:
            if position - done > room:
                return None
            position += max(_PROBE_BYTES, (position - done) // 2)
            continue
        before, after = _common(base, at, new, position, position - done)
        if position - before > done:
            parts.append(new[done : position - before])
            room -= position - before - done + 2 * _NUMBER_BYTES
        parts.append((at - before, before + after))
        if (room := room - 2 * _NUMBER_BYTES) < 0:
            return None
        done = position = position + after
        expected = at + after
    if len(new) - done > room:
        return None
    return _packed([*parts, new[done:]] if done < len(new) else parts, len(base))


def _common(base: bytes, at: int, new: bytes, position: int, most_before: int) -> tuple[int, int]:
    """How many bytes are equal before, and from, `at` in the base and `position` in the new data."""
    view = memoryview(base)
    before = _longest(min(at, most_before), lambda n: new.endswith(view[at - n : at], 0, position))
    return before, _longest(len(base) - at, lambda n: new.startswith(view[at : at + n], position))


def _longest(high: int, is_equal: Callable[[int], bool]) -> int:
    low = 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if is_equal(middle) else (low, middle - 1)
    return low


def _packed(parts: list[bytes | tuple[int, int]], base_length: int) -> bytes:
    numbers, added = [len(parts)], b""
    first_added = base_length + _NUMBER_BYTES * (1 + 2 * len(parts))
    for part in parts:
        if isinstance(part, bytes):
            numbers += (first_added + len(added), len(part))
            added += part
        else:
            numbers += part
    return b"".join([number.to_bytes(_NUMBER_BYTES) for number in numbers]) + added
