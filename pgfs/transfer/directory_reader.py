"""Reads a directory on a local filesystem, as the source of an `init` or an `import`."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator, Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path

import msgspec

from pgfs.errors import PgfsError
from pgfs.model import limits
from pgfs.model.operations import Attributes
from pgfs.store.content.file_content import Body
from pgfs.transfer.directory_cursor import DirectoryCursor, file_error, proc_path
from pgfs.transfer.ingest import Ingest
from pgfs.transfer.source_items import AttributeFilter, Items, SourceItem
from pgfs.transfer.tally import Tally

# O_NONBLOCK, because a file may have been replaced by a FIFO since it was listed, and opening a FIFO would block.
READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_ATTEMPTS = 3
_GET_FLAGS, _REPORTED_FLAGS = 0x80006601 | struct.calcsize("l") << 16, 0x70  # FS_IOC_GETFLAGS; chattr's i, a and d
_FLAG_OMISSION = "a chattr flag: immutable, append-only or no-dump"
_HINT = "make it readable, or move it elsewhere"


class FileFingerprint(msgspec.Struct, frozen=True, gc=False):
    """The parts of a file's status that change when the file is changed or replaced."""

    identity: tuple[int, int]
    """The device and inode numbers."""
    mode: int
    size: int
    mtime: int
    ctime: int | tuple[int, int]
    """The top directory has its owner and group here instead, because `init` renames it, which changes its ctime."""


Fingerprints = dict[bytes, FileFingerprint]
Bodies = Mapping[FileFingerprint, Body]


def fingerprints_of(top: Path) -> Fingerprints:
    """The fingerprint of everything in the directory, by path. It reads no content."""
    return {path: _fingerprint(path, found) for path, _, _, found in _walk(top) if found}


def require_readable(top: Path, tally: Tally) -> None:
    """Raises if any file is unreadable, so that a long transfer fails at its start. Root can read everything."""
    for path, directory, name, found in _walk(top, stats_files=False) if os.geteuid() else ():
        if not found and not os.access(name, os.R_OK, dir_fd=directory):
            try:
                os.close(os.open(name, READ_FLAGS, dir_fd=directory))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise file_error("read", top, path, error, _HINT) from None
        tally.add_entry()


def read(top: Path, ingest: Ingest, known: Mapping[FileFingerprint, Body] = {}) -> tuple[Items, Fingerprints]:
    """Reads the whole directory, and passes the files' content to `ingest`.

    `known` has the content of files that an earlier pass has read. A file with the same fingerprint is not read again.
    """
    items: Items = {}
    fingerprints: Fingerprints = {}
    reader = _Reader(top, ingest, known)
    for path, directory, name, found in _walk(top, stats_files=False):
        try:
            if found is None or stat.S_ISREG(found.st_mode):
                items[path], fingerprints[path] = reader.file(path, directory, name)
            else:
                items[path], fingerprints[path] = reader.other(path, directory, name, found), _fingerprint(path, found)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise file_error("read", top, path, error, _HINT) from None
        ingest.tally.add_entry()
    return items, fingerprints


def extents(descriptor: int, size: int, end: int = 0) -> Iterator[tuple[int, int]]:
    """Yields (start, end) of each range of the file from offset `end` on that is not a hole.

    Before each yield, it seeks the descriptor to the start of that range.
    """
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
        os.lseek(descriptor, start, os.SEEK_SET)
        yield start, end


class _Reader:
    def __init__(self, top: Path, ingest: Ingest, known: Bodies) -> None:
        self._top, self._ingest, self._known = top, ingest, known
        self._filter = AttributeFilter(ingest.tally)
        self._linked: dict[FileFingerprint, SourceItem] = {}
        self._without_flags: set[int] = set()
        """The devices whose filesystem has no chattr flags."""

    def file(self, path: bytes, directory: int, name: bytes) -> tuple[SourceItem, FileFingerprint]:
        """Reads a regular file. If the file changes meanwhile, it starts again."""
        for _ in range(_ATTEMPTS):
            descriptor = os.open(name, READ_FLAGS, dir_fd=directory)
            try:
                found = os.fstat(descriptor)
                fingerprint = _fingerprint(path, found)
                if found.st_nlink > 1 and fingerprint in self._linked:
                    return self._linked[fingerprint], fingerprint
                xattrs = xattrs_of(descriptor)
                body = self._known[fingerprint] if fingerprint in self._known else self._content(descriptor, found)
                after = os.fstat(descriptor)
                is_flagged = self._is_flagged(descriptor, found)
            finally:
                os.close(descriptor)
            if body is not None and (after.st_ctime_ns, after.st_size) == (found.st_ctime_ns, found.st_size):
                if is_flagged:
                    self._ingest.tally.omit(_FLAG_OMISSION, path)
                item = SourceItem(fingerprint, self._attributes(path, found, None, xattrs), body)
                if found.st_nlink > 1:
                    self._linked[fingerprint] = item
                return item, fingerprint
        raise PgfsError(
            f"{self._top}{os.fsdecode(path)} keeps changing while it is read.", "stop what writes to it, and try again"
        )

    def other(self, path: bytes, directory: int, name: bytes, found: os.stat_result) -> SourceItem:
        """Reads a directory's own attributes, a symlink or a special file."""
        target = os.readlink(name, dir_fd=directory) if stat.S_ISLNK(found.st_mode) else None
        if stat.S_ISDIR(found.st_mode):
            descriptor = os.open(name, READ_FLAGS | os.O_DIRECTORY, dir_fd=directory)
            try:
                if self._is_flagged(descriptor, found):
                    self._ingest.tally.omit(_FLAG_OMISSION, path)
            finally:
                os.close(descriptor)
        return SourceItem(
            _fingerprint(path, found), self._attributes(path, found, target, xattrs_of(proc_path(directory, name)))
        )

    def _is_flagged(self, descriptor: int, found: os.stat_result) -> bool:
        if found.st_dev not in self._without_flags:
            try:
                return bool(struct.unpack_from("i", fcntl.ioctl(descriptor, _GET_FLAGS, bytes(8)))[0] & _REPORTED_FLAGS)
            except OSError:
                self._without_flags.add(found.st_dev)
        return False

    def _content(self, descriptor: int, found: os.stat_result) -> Body | None:
        """None if the file has shrunk, or is no longer a regular file."""
        if not stat.S_ISREG(found.st_mode):
            return None
        body: Body = {}
        # Some filesystems, including pgfs, do not report holes. So in a sparse file, blocks of zeros become holes too.
        is_sparse = found.st_blocks * 512 < found.st_size
        for start, end in extents(descriptor, found.st_size) if is_sparse else [(0, found.st_size)]:
            if not self._ingest.add_range(partial(os.read, descriptor), start, end, found.st_size, body, is_sparse):
                return None
        return body

    def _attributes(
        self, path: bytes, found: os.stat_result, target: bytes | None, xattrs: dict[bytes, bytes]
    ) -> Attributes:
        owner, times = (found.st_uid, found.st_gid), (found.st_atime_ns, found.st_mtime_ns)
        return self._filter.attributes(path, found.st_mode, owner, found.st_size, times, found.st_rdev, target, xattrs)


def _walk(top: Path, stats_files: bool = True) -> Iterator[tuple[bytes, int, bytes, os.stat_result | None]]:
    """Yields (path, descriptor of its directory, name, status), parents first. It skips files that vanish meanwhile.

    Without `stats_files`, the status of a regular file is None.
    """
    path, waiting = b"", [b""]
    try:
        with DirectoryCursor(top) as cursor:
            yield b"", cursor.at(b""), b".", os.fstat(cursor.at(b""))
            while waiting:
                parent = path = waiting.pop()
                try:
                    directory = cursor.at(parent)
                    with os.scandir(directory) as listing:
                        entries = sorted([(os.fsencode(entry.name), entry) for entry in listing], key=itemgetter(0))
                except FileNotFoundError:
                    continue
                for name, entry in entries:
                    path = parent + b"/" + name
                    if len(path) > limits.MAX_PATH_BYTES:
                        raise OSError(errno.ENAMETOOLONG, "its path is too long")
                    if not stats_files and entry.is_file(follow_symlinks=False):
                        yield path, directory, name, None
                        continue
                    try:
                        found = os.lstat(name, dir_fd=directory)
                    except FileNotFoundError:
                        continue
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(path)
                    yield path, directory, name, found
    except OSError as error:
        raise file_error("read", top, path, error, _HINT) from None


def _fingerprint(path: bytes, found: os.stat_result) -> FileFingerprint:
    changed = found.st_ctime_ns if path else (found.st_uid, found.st_gid)
    return FileFingerprint((found.st_dev, found.st_ino), found.st_mode, found.st_size, found.st_mtime_ns, changed)


def xattrs_of(file: int | bytes) -> dict[bytes, bytes]:
    """Takes a descriptor, or a path whose last name is not followed if it is a symlink."""
    follow = isinstance(file, int)
    try:
        names = os.listxattr(file, follow_symlinks=follow)
        return {os.fsencode(name): os.getxattr(file, name, follow_symlinks=follow) for name in names} if names else {}
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return {}
        raise
