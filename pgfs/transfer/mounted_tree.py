"""Reads a tree through a mount, as a program would. A restore drill compares the result with the stored tree."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from pgfs.errors import DamageError
from pgfs.model import acls, paths
from pgfs.model.blocks import BLOCK_SIZE
from pgfs.model.operations import Attributes, flat_xattrs
from pgfs.transfer.directory_cursor import DirectoryCursor, proc_path
from pgfs.transfer.directory_reader import READ_FLAGS, xattrs_of
from pgfs.transfer.stored_tree import Pieces, StoredEntry


class MountedTree:
    """Has the same `entries` and read() as StoredTree.

    Use it only on a scratch branch: it changes the mode of each file that its owner cannot read. The entry still has
    the original mode.
    """

    def __init__(self, top: Path) -> None:
        self._top = top
        self.entries: list[StoredEntry] = []
        """In depth-first order. read() fills the list."""
        self.has_changed_modes = False
        self._first: dict[int, StoredEntry] = {}

    def read(self) -> Iterator[tuple[StoredEntry, None, Pieces]]:
        waiting = [b""]
        with DirectoryCursor(self._top) as cursor:
            while waiting:
                path = waiting.pop()
                try:
                    entry = self._entry(path, *(cursor.parent_and_name(path) if path else (cursor.at(b""), b".")))
                    if stat.S_ISDIR(entry.attributes.mode):
                        names = sorted(map(os.fsencode, os.listdir(cursor.at(path))), reverse=True)
                        waiting += [path + b"/" + name for name in names]
                except OSError as error:
                    raise _unreadable(path, error.strerror) from None
                self.entries.append(entry)
                yield entry, None, _pieces(cursor, entry)

    def _entry(self, path: bytes, directory: int, name: bytes) -> StoredEntry:
        found = os.lstat(name, dir_fd=directory)
        if first := self._first.get(found.st_ino):
            return first._replace(path=path, first_name=first.path)
        needed = stat.S_IRUSR | stat.S_IXUSR * stat.S_ISDIR(found.st_mode)
        if found.st_uid == os.geteuid() != 0 and found.st_mode & needed != needed:
            os.chmod(name, stat.S_IMODE(found.st_mode) | needed, dir_fd=directory)
            self.has_changed_modes = True
        target = os.readlink(name, dir_fd=directory) if stat.S_ISLNK(found.st_mode) else None
        xattrs = flat_xattrs(xattrs_of(proc_path(directory, name)).items())
        attributes = Attributes.new(found.st_mode, found.st_uid, found.st_gid, found.st_rdev, target)
        attributes = msgspec.structs.replace(attributes, size=found.st_size, xattrs=xattrs)
        # The chmod above has changed the file's ACL too, and with_mode() undoes that in the entry.
        entry = StoredEntry(path, found.st_ino, acls.with_mode(attributes, found.st_mode), None)
        if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
            self._first[found.st_ino] = entry
        return entry


def _pieces(cursor: DirectoryCursor, entry: StoredEntry) -> Pieces:
    offset = 0
    try:
        directory, name = cursor.parent_and_name(entry.path)
        descriptor = os.open(name, READ_FLAGS, dir_fd=directory)  # open() would cost the mount more requests
        try:
            while data := os.read(descriptor, min(BLOCK_SIZE, max(entry.attributes.size - offset, 1))):
                yield offset, memoryview(data)
                offset += len(data)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(entry.path, error.strerror) from None
    if offset != entry.attributes.size:
        raise _unreadable(entry.path, f"it gave {offset:,} of {entry.attributes.size:,} bytes")


def _unreadable(path: bytes, reason: str | None) -> DamageError:
    return DamageError(f"Cannot read {paths.spelled(path)} through a mount: {reason}.", "pgfs check")
