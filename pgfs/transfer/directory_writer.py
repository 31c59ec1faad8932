"""Writes a stored tree into an empty directory. It overwrites nothing, and follows no symlink."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from pgfs.model import acls
from pgfs.model.clock import NANOSECONDS
from pgfs.model.operations import Attributes
from pgfs.transfer.directory_cursor import DirectoryCursor, file_error, proc_path
from pgfs.transfer.source_items import without_unintended_setid, xattr_pairs
from pgfs.transfer.stored_tree import Pieces, StoredEntry, StoredTree
from pgfs.transfer.tally import Tally

_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# The filesystem cannot store an attribute, or this user may not set it.
_UNSUPPORTED = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.EINVAL, errno.E2BIG, errno.ERANGE, errno.ENOSYS)


class DirectoryWriter:
    """Works in two passes: write() creates the files, and finish() sets their attributes.

    Between the two, this user can read every file and other users none, so the copy can be verified then.
    """

    def __init__(self, tree: StoredTree, top: Path, tally: Tally) -> None:
        self._tree, self._top, self._tally = tree, top, tally
        self._path = b""
        self._inherits_acls = False
        self._finished: set[int] = set()
        self.left_out: set[bytes] = set()
        """The paths of the special files that this user may not create."""

    def write(self, finishes_files: bool = False) -> None:
        """`finishes_files` sets a file's attributes at once, which is faster. The top must then be private, and the
        copy may not be readable afterwards.
        """
        with self._translating_errors(), DirectoryCursor(self._top) as cursor, DirectoryCursor(self._top) as links:
            self._inherits_acls = _has_default_acl(cursor.at(b""))
            for entry, _, pieces in self._tree.read():
                self._path = entry.path
                if entry.first_name in self.left_out:
                    self._leave_out(entry)
                elif entry.first_name is not None:
                    (source, old), (directory, name) = (
                        links.parent_and_name(entry.first_name),
                        cursor.parent_and_name(entry.path),
                    )
                    os.link(old, name, src_dir_fd=source, dst_dir_fd=directory, follow_symlinks=False)
                elif entry.path:
                    self._create(*cursor.parent_and_name(entry.path), entry, pieces)
                    if finishes_files and stat.S_ISREG(entry.attributes.mode) and entry.attributes.nlink == 1:
                        self._finish(cursor, entry)
                        self._finished.add(entry.inode)
                self._tally.add_entry()

    def finish(self) -> None:
        """Sets the attributes, children before their directory, and reports those that could not be set."""
        with self._translating_errors(), DirectoryCursor(self._top) as cursor:
            for entry in reversed(self._tree.entries):
                self._path = entry.path
                if entry.first_name is None and entry.path not in self.left_out and entry.inode not in self._finished:
                    self._finish(cursor, entry)

    def _finish(self, cursor: DirectoryCursor, entry: StoredEntry) -> None:
        directory, name = cursor.parent_and_name(entry.path)
        if entry.attributes.target is None and (self._inherits_acls or not name):
            _remove_acls(proc_path(directory, name) if name else directory, acls.NAMES)
        self._set_attributes(directory, name, entry.attributes)

    def _create(self, directory: int, name: bytes, entry: StoredEntry, pieces: Pieces) -> None:
        a = entry.attributes
        if stat.S_ISREG(a.mode):
            descriptor = os.open(name, _CREATING, 0o600, dir_fd=directory)
            try:
                self._fill(descriptor, a.size, pieces)
            finally:
                os.close(descriptor)
        elif stat.S_ISDIR(a.mode):
            os.mkdir(name, 0o700, dir_fd=directory)
        elif a.target is not None:
            os.symlink(a.target, name, dir_fd=directory)
        else:
            try:
                os.mknod(name, stat.S_IFMT(a.mode) | 0o600, a.rdev, dir_fd=directory)
            except PermissionError:
                self._leave_out(entry)

    def _fill(self, descriptor: int, size: int, pieces: Pieces) -> None:
        end = 0
        for end, piece in pieces:
            self._tally.add_bytes(len(piece))
            while piece:
                written = os.pwrite(descriptor, piece, end)
                end, piece = end + written, piece[written:]
        if end != size:
            os.ftruncate(descriptor, size)

    def _leave_out(self, entry: StoredEntry) -> None:
        self.left_out.add(entry.path)
        self._tally.omit("a special file that you may not create there", entry.path)

    def _set_attributes(self, directory: int, name: bytes, a: Attributes) -> None:
        """Without a name, those of the directory itself."""
        file, parent, follow = name or directory, directory if name else None, not name
        found = os.stat(file, dir_fd=parent, follow_symlinks=follow)
        owner = found.st_uid, found.st_gid
        if owner != (a.uid, a.gid):
            for uid in (a.uid, -1):
                with _if_possible():
                    os.chown(file, uid, a.gid, dir_fd=parent, follow_symlinks=follow)
                    owner = found.st_uid if uid == -1 else uid, a.gid
                    break
        mtime, mode = a.mtime * NANOSECONDS + a.mtime_ns, without_unintended_setid(a.mode, (a.uid, a.gid), owner)
        # The ACLs come last, because an ACL may remove the write permission that setting the others needs.
        for key, value in sorted(xattr_pairs(a), key=lambda pair: pair[0] in acls.NAMES):
            try:
                os.setxattr(proc_path(directory, name) if name else directory, key, value, follow_symlinks=follow)
            except OSError as error:
                if error.errno not in (*_UNSUPPORTED, errno.ENOSPC):  # ext4 allows one block of xattrs for each file
                    raise
                what = "an ACL" if key in acls.NAMES else "an extended attribute"
                self._tally.omit(f"{what} that cannot be set there", self._path)
                if key == acls.ACCESS:
                    mode = acls.mode_without(mode, value)
        with _if_possible():
            os.utime(file, ns=(a.atime * NANOSECONDS + a.atime_ns, mtime), dir_fd=parent, follow_symlinks=follow)
        if a.target is None:
            with _if_possible():
                os.chmod(file, stat.S_IMODE(mode), dir_fd=parent)
        found = os.stat(file, dir_fd=parent, follow_symlinks=follow)
        for what, holds in (
            ("an owner or a group that you may not give", (found.st_uid, found.st_gid) == (a.uid, a.gid)),
            ("a mode that cannot be set there", found.st_mode == a.mode or a.target is not None),
            ("a time that cannot be set there", found.st_mtime_ns == mtime),
        ):
            if not holds:
                self._tally.omit(what, self._path)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = "free some space, and try again" if error.errno in _NO_ROOM else "try again, or on another disk"
            raise file_error("write", self._top, self._path, error, hint) from None


def _has_default_acl(directory: int) -> bool:
    with _if_possible():
        return os.fsdecode(acls.DEFAULT) in os.listxattr(directory)
    return False


def _remove_acls(file: int | bytes, names: Iterable[bytes]) -> None:
    """Removes ACLs that were inherited from the destination. They could admit users whom the tree keeps out."""
    for name in names:
        with _if_possible():
            os.removexattr(file, name, follow_symlinks=isinstance(file, int))


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """Ignores the errors that mean that an attribute is unsupported, forbidden or absent."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.ENODATA):
            raise
