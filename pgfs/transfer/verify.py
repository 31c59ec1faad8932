"""Compares what the database returns with what a directory holds, byte for byte."""

import errno
import itertools
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from pgfs.model.blocks import BLOCK_SIZE
from pgfs.model.operations import Attributes
from pgfs.store.content.file_content import Body
from pgfs.transfer.directory_cursor import DirectoryCursor, file_error
from pgfs.transfer.directory_reader import READ_FLAGS, Bodies, FileFingerprint, Fingerprints, extents
from pgfs.transfer.source_items import Items, fixed_attributes, settable_attributes
from pgfs.transfer.stored_tree import Fetch, Pieces, StoredTree, with_content
from pgfs.transfer.tally import Tally

# These errors mean that the file was removed or replaced after it was listed.
_HAS_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.EISDIR, errno.ESPIPE, errno.ENXIO)


def proven_bodies(
    items: Items, top: Path, fingerprints: Fingerprints, known: Bodies, fetch: Fetch, tally: Tally
) -> Bodies:
    """Adds to `known` each item's body whose stored chunks give exactly the file that is now at the item's path.

    It needs no stored tree, so it can run while the tree is being committed.
    """
    proven = dict(known)
    last_names = {stamp: path for path, stamp in fingerprints.items() if stamp not in known}
    files = ((path, body) for path in last_names.values() if (body := items[path].body) is not None)
    with DirectoryCursor(top) as cursor:
        for path, body, pieces in with_content(files, fetch):
            tally.add_entry()
            if _matches(top, cursor, path, items[path].attributes, pieces, tally):
                proven[fingerprints[path]] = body
    return proven


def differences(
    tree: StoredTree, top: Path, fingerprints: Fingerprints, tally: Tally, proven: Mapping[FileFingerprint, Body] = {}
) -> set[bytes]:
    """The paths that exist on one side only, or that differ in type, content or hard links.

    A file is not read again if its stored body is the one in `proven`.
    """
    wrong = set(fingerprints.keys() ^ {entry.path for entry in tree.entries})
    first_names: dict[tuple[int, int], bytes] = {}
    unread = []
    for entry, body in tree.bodies(tree.entries) if proven else zip(tree.entries, itertools.repeat(None)):
        path, _, a, first_name = entry
        if (stamp := fingerprints.get(path)) is None:
            continue
        first_on_disk = first_names.setdefault(stamp.identity, path)
        if stat.S_IFMT(stamp.mode) != stat.S_IFMT(a.mode) or first_on_disk != (first_name or path):
            wrong.add(path)
        elif first_name or (body is not None and stamp.size == a.size and proven.get(stamp) == body):
            tally.add_entry()
        else:
            unread.append(entry)
    with DirectoryCursor(top) as cursor:
        for entry, _, pieces in tree.read(unread):
            tally.add_entry()
            if not _matches(top, cursor, entry.path, entry.attributes, pieces, tally):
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


def _matches(top: Path, cursor: DirectoryCursor, path: bytes, a: Attributes, pieces: Pieces, tally: Tally) -> bool:
    """Whether the file on disk has this content, symlink target or device number."""
    try:
        directory, name = cursor.parent_and_name(path)
        if stat.S_ISREG(a.mode):
            return _has_content(os.open(name, READ_FLAGS, dir_fd=directory), a.size, pieces, tally)
        if a.target is not None:
            return os.readlink(name, dir_fd=directory) == a.target
        return stat.S_ISDIR(a.mode) or os.lstat(name, dir_fd=directory).st_rdev == a.rdev
    except OSError as error:
        if error.errno not in _HAS_CHANGED:
            raise file_error("read", top, path, error, "try again") from None
        return False


def _has_content(descriptor: int, size: int, pieces: Pieces, tally: Tally) -> bool:
    """Closes the descriptor."""
    try:
        position = 0
        for offset, piece in pieces:
            if offset > position and not _is_zeros(descriptor, position, offset):
                return False
            if os.pread(descriptor, len(piece), offset) != piece.tobytes():
                return False
            position = offset + len(piece)
            tally.add_bytes(len(piece))
        if position < size and not _is_zeros(descriptor, position, size):
            return False
        return os.lseek(descriptor, 0, os.SEEK_END) == size
    finally:
        os.close(descriptor)


def _is_zeros(descriptor: int, first: int, last: int) -> bool:
    for start, end in extents(descriptor, last, first):
        for offset in range(start, end, BLOCK_SIZE):
            count = min(BLOCK_SIZE, end - offset)
            if os.pread(descriptor, count, offset) != bytes(count):
                return False
    return True
