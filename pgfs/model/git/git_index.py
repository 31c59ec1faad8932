"""Reads the file names in a git index. libgit2 cannot read a split, a sparse or a SHA-256 index."""

from contextlib import suppress

NAME, SHARED_PREFIX = b"index", b"sharedindex."
"""A split index keeps most of its names in a second file, of the same format."""

_HEADER, _STAT_BYTES, _HASH_SIZES = 12, 40, (20, 32)
_IS_EXTENDED, _LENGTH = 0x4000, 0xFFF


def names_in(index: bytes) -> list[bytes] | None:
    """Relative to the repository's top. None if it is no index, or is damaged."""
    if index[:7] == b"DIRC\0\0\0" and index[7:8] in (b"\2", b"\3", b"\4"):
        for hash_size in _HASH_SIZES:
            with suppress(ValueError, IndexError):
                return _names(index, hash_size)
    return None


def _names(index: bytes, hash_size: int) -> list[bytes]:
    names, name, start, is_compressed = [], b"", _HEADER, index[7] == 4
    for _ in range(int.from_bytes(index[8:_HEADER])):
        at = start + _STAT_BYTES + hash_size
        flags = index[at] << 8 | index[at + 1]
        at += 4 if flags & _IS_EXTENDED else 2
        dropped = len(name)
        if is_compressed:  # how much of the previous name is not shared
            dropped = index[at] & 0x7F
            while index[at] & 0x80:
                at += 1
                dropped = (dropped + 1) << 7 | index[at] & 0x7F
            at += 1
        end = index.index(b"\0", at)
        name = name[: len(name) - dropped] + index[at:end]
        if min(len(name), _LENGTH) != flags & _LENGTH:
            raise ValueError
        names.append(name)
        start = end + 1 if is_compressed else start + ((end - start + 8) & ~7)
    return names
