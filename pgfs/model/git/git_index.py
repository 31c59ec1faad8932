"""Reads, merges and writes git's index. libgit2 cannot read a split, a sparse or a SHA-256 index.

The format is in gitformat-index(5).
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

NAME, SHARED_PREFIX = b"index", b"sharedindex."
"""A split index keeps most of its entries in a second file, of the same format."""

_HEADER, _STAT_BYTES, _HASHES = 12, 40, {20: "sha1", 32: "sha256"}
_IS_EXTENDED, _STAGE, _LENGTH = 0x4000, 0x3000, 0xFFF
_MODE, _TREE_MODE = slice(24, 28), 0o40000


class Entry(NamedTuple):
    name: bytes
    """Relative to the top. In a sparse index, a directory that is not checked out is one entry, ending in a slash."""
    stage: int
    value: bytes
    """The mode, the object's id and the flags: all that counts as staged."""
    stat: bytes
    """git's cache of the file's times, inode and size."""


class Index(NamedTuple):
    entries: list[Entry]
    hash_size: int
    link: bytes
    """The extension of a split index, or empty."""

    @property
    def shared_name(self) -> bytes | None:
        shared = self.link[: self.hash_size]
        return SHARED_PREFIX + shared.hex().encode() if any(shared) else None

    def joined(self, shared: "Index") -> "Index":
        """The whole of a split index. Its first entries replace some of the shared ones, and have no names."""
        (deleted, rest), own = _bitmap(self.link[self.hash_size :]), iter(self.entries)
        entries = list(shared.entries)
        for position, entry in zip(_bitmap(rest)[0], own, strict=False):
            entries[position] = entry._replace(name=entries[position].name)
        gone = set(deleted)
        return Index([*(e for position, e in enumerate(entries) if position not in gone), *own], self.hash_size, b"")

    def by_name(self) -> dict[bytes, dict[int, Entry]]:
        found: dict[bytes, dict[int, Entry]] = {}
        for entry in self.entries:
            found.setdefault(entry.name, {})[entry.stage] = entry
        return found

    def unmerged(self) -> set[bytes]:
        return {entry.name for entry in self.entries if entry.stage}

    def staged(self) -> set[tuple[bytes, bytes]]:
        """What stays the same when `git status` rewrites the index."""
        return {(entry.name, entry.value) for entry in self.entries}


def parse(data: bytes) -> Index | None:
    """None if it is no index, or is damaged."""
    if data[:7] == b"DIRC\0\0\0" and data[7:8] in (b"\2", b"\3", b"\4"):
        for hash_size in _HASHES:
            with suppress(ValueError, IndexError):
                return _parse(data, hash_size)
    return None


def surely_lacks(data: bytes, name: bytes) -> bool:
    """Whether no entry is at or below the name, judged without parsing. Only versions 2 and 3 spell names in full."""
    return data[7:8] in (b"\2", b"\3") and name + b"\0" not in data and name + b"/" not in data


def names_in(data: bytes) -> list[bytes] | None:
    return (index := parse(data)) and [entry.name for entry in index.entries]


def merged(base: Index, ours: Index, theirs: Index) -> tuple[Index | None, list[bytes]]:
    """Takes each path that only theirs has changed. Also returns the paths that both have, which stay as in ours.

    The index is None if that changes nothing.
    """
    old, new, present = base.staged(), theirs.staged(), ours.staged()
    changed, own, differing = ({name for name, _ in a ^ b} for a, b in ((old, new), (old, present), (new, present)))
    files = {name.rstrip(b"/") for name, _ in present - old}
    directories = {above for name in files for above in _directories(name)}
    clashing = {
        name
        for name, _ in new - old
        if name.rstrip(b"/") in directories or not files.isdisjoint(_directories(name))  # a file and a directory
    }
    contested = changed & differing & (own | clashing)
    if not (taken := (changed & differing) - contested):
        return None, sorted(contested)
    # Without their stat data, git compares these entries with the files.
    entries = [entry._replace(stat=bytes(_STAT_BYTES)) for entry in theirs.entries if entry.name in taken]
    entries += [entry for entry in ours.entries if entry.name not in taken]
    return Index(entries, (theirs if theirs.entries else ours).hash_size, b""), sorted(contested)


def serialised(index: Index) -> bytes:
    """Without the optional extensions, which are caches that git builds again."""
    flags_at, parts = 4 + index.hash_size, []
    entries = [entry for _, stages in sorted(index.by_name().items()) for _, entry in sorted(stages.items())]
    for name, _, value, stat in entries:
        flags = int.from_bytes(value[flags_at : flags_at + 2]) | min(len(name), _LENGTH)
        fields = (stat[: _MODE.start], value[:4], stat[_MODE.stop :], value[4:flags_at], flags.to_bytes(2))
        record = b"".join((*fields, value[flags_at + 2 :], name))
        parts.append(record + bytes(8 - len(record) % 8))
    version = 3 if any(len(entry.value) > flags_at + 2 for entry in entries) else 2
    sparse = b"sdir\0\0\0\0" * any(entry.name.endswith(b"/") for entry in entries)
    data = b"".join((b"DIRC", struct.pack(">II", version, len(entries)), *parts, sparse))
    return data + hashlib.new(_HASHES[index.hash_size], data).digest()


def new_trees(index: Index, former: Index) -> dict[bytes, bytes]:
    """git expects the trees of a sparse index to exist. These are the changed ones, as loose objects by their ids."""
    if not any(entry.name.endswith(b"/") for entry in index.entries) or any(entry.stage for entry in index.entries):
        return {}
    changed = {b"", *(above for name, _ in index.staged() ^ former.staged() for above in _directories(name))}
    listings: dict[bytes, dict[bytes, bytes]] = {}
    found = {}

    def enter(name: bytes, mode: int, digest: bytes) -> None:
        parent, _, last = name.rstrip(b"/").rpartition(b"/")
        listings[parent][last + b"/" * name.endswith(b"/")] = b"%o %s\0%s" % (mode, last, digest)

    for name, _, value, _ in index.entries:
        listings |= {above: {} for above in (b"", *_directories(name)) if above not in listings}
        enter(name, int.from_bytes(value[:4]), value[4 : 4 + index.hash_size])
    for directory in sorted(listings, reverse=True):
        tree = b"".join(line for _, line in sorted(listings[directory].items()))
        tree = b"tree %d\0%s" % (len(tree), tree)
        digest = hashlib.new(_HASHES[index.hash_size], tree).digest()
        if directory:
            enter(directory + b"/", _TREE_MODE, digest)
        if directory in changed:
            found[digest.hex().encode()] = zlib.compress(tree)
    return found


def _parse(data: bytes, hash_size: int) -> Index:
    entries, name, start, is_compressed = [], b"", _HEADER, data[7] == 4
    for _ in range(int.from_bytes(data[8:_HEADER])):
        stat, flags_at = data[start : start + _STAT_BYTES], start + _STAT_BYTES + hash_size
        flags = data[flags_at] << 8 | data[flags_at + 1]
        at = flags_at + (4 if flags & _IS_EXTENDED else 2)
        value = stat[_MODE] + data[start + _STAT_BYTES : flags_at] + (flags & ~_LENGTH).to_bytes(2)
        value += data[flags_at + 2 : at]
        dropped = len(name)
        if is_compressed:  # how much of the previous name is not shared
            dropped, at = offset_at(data, at)
        end = data.index(b"\0", at)
        name = name[: len(name) - dropped] + data[at:end]
        if min(len(name), _LENGTH) != flags & _LENGTH:
            raise ValueError
        entries.append(Entry(name, flags & _STAGE, value, stat))
        start = end + 1 if is_compressed else start + ((end - start + 8) & ~7)
    extensions = {}
    while start < len(data) - hash_size:
        end = start + 8 + int.from_bytes(data[start + 4 : start + 8])
        extensions[data[start : start + 4]], start = data[start + 8 : end], end
    if start != len(data) - hash_size:
        raise ValueError
    return Index(entries, hash_size, extensions.get(b"link", b""))


def offset_at(data: bytes, at: int) -> tuple[int, int]:
    """A number of variable length, as in an index of version 4 and in a pack, and the position after it."""
    number = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        number = (number + 1) << 7 | data[at] & 0x7F
    return number, at + 1


def _bitmap(data: bytes) -> tuple[list[int], bytes]:
    """The positions that an EWAH bitmap has set, and the data after it."""
    size, count = int.from_bytes(data[:4]), int.from_bytes(data[4:8])
    words, found, position = iter(struct.unpack_from(f">{count}Q", data, 8) if data else ()), list[int](), 0
    for marker in words:
        run = 64 * (marker >> 1 & 0xFFFFFFFF)
        found += range(position, min(position + run, size)) if marker & 1 else ()
        position += run
        for _, word in zip(range(marker >> 33), words, strict=False):
            found += [position + bit for bit in range(64) if word >> bit & 1]
            position += 64
    return found, data[12 + 8 * count :]


def _directories(name: bytes) -> Iterator[bytes]:
    name = name.rstrip(b"/")
    while name := name.rpartition(b"/")[0]:
        yield name
