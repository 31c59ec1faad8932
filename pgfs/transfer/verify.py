"""Compares what the database returns with what a directory holds, byte for byte."""

import errno
import os
import stat
from collections.abc import Container
from pathlib import Path

from pgfs.model.blocks import BLOCK_SIZE
from pgfs.transfer.directory_cursor import DirectoryCursor, file_error
from pgfs.transfer.directory_reader import READ_FLAGS, Fingerprints, extents
from pgfs.transfer.source_items import Items, fixed_attributes, settable_attributes
from pgfs.transfer.stored_tree import Pieces, StoredEntry, StoredTree
from pgfs.transfer.tally import Tally

# These errors mean that the file was removed or replaced after it was listed.
_HAS_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.EISDIR, errno.ESPIPE, errno.ENXIO)


def differences(
    tree: StoredTree, top: Path, fingerprints: Fingerprints, tally: Tally, read: Container[bytes] = ()
) -> set[bytes]:
    """The paths that exist on one side only, or that differ in type, content or hard links.

    The content of the paths in `read` has been compared in an earlier pass, and is skipped.
    """
    wrong = set(fingerprints.keys() ^ {entry.path for entry in tree.entries})
    first_names: dict[tuple[int, int], bytes] = {}
    with DirectoryCursor(top) as cursor:
        for entry, _, pieces in tree.read(lambda entry, _: entry.path not in read):
            tally.add_entry()
            if (fingerprint := fingerprints.get(entry.path)) is None:
                continue
            try:
                is_same = (
                    stat.S_IFMT(fingerprint.mode) == stat.S_IFMT(entry.attributes.mode)
                    and first_names.setdefault(fingerprint.identity, entry.path) == (entry.first_name or entry.path)
                    and (entry.first_name is not None or entry.path in read or _matches(cursor, entry, pieces, tally))
                )
            except OSError as error:
                if error.errno not in _HAS_CHANGED:
                    raise file_error("read", top, entry.path, error, "try again") from None
                is_same = False
            if not is_same:
                wrong.add(entry.path)
    return wrong


def other_attributes(tree: StoredTree, items: Items) -> set[bytes]:
    """The paths whose stored attributes differ from those of the source's item."""
    return {
        path
        for path, _, a, _ in tree.entries
        if (item := items.get(path))
        and (settable_attributes(a), fixed_attributes(a))
        != (settable_attributes(b := item.attributes), fixed_attributes(b))
    }


def _matches(cursor: DirectoryCursor, entry: StoredEntry, pieces: Pieces, tally: Tally) -> bool:
    """Whether the file on disk has the entry's content, symlink target or device number."""
    a, (directory, name) = entry.attributes, cursor.parent_and_name(entry.path)
    if a.target is not None:
        return os.readlink(name, dir_fd=directory) == a.target
    if not stat.S_ISREG(a.mode):
        return stat.S_ISDIR(a.mode) or os.lstat(name, dir_fd=directory).st_rdev == a.rdev
    descriptor = os.open(name, READ_FLAGS, dir_fd=directory)
    try:
        position = 0
        for offset, piece in pieces:
            if offset > position and not _is_zeros(descriptor, position, offset):
                return False
            if os.pread(descriptor, len(piece), offset) != piece.tobytes():
                return False
            position = offset + len(piece)
            tally.add_bytes(len(piece))
        if position < a.size and not _is_zeros(descriptor, position, a.size):
            return False
        return os.lseek(descriptor, 0, os.SEEK_END) == a.size
    finally:
        os.close(descriptor)


def _is_zeros(descriptor: int, first: int, last: int) -> bool:
    for start, end in extents(descriptor, last, first):
        for offset in range(start, end, BLOCK_SIZE):
            count = min(BLOCK_SIZE, end - offset)
            if os.pread(descriptor, count, offset) != bytes(count):
                return False
    return True
