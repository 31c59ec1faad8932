"""File operations for building a copy beside its destination, and moving it into place without overwriting anything."""

import ctypes
import errno
import os
import secrets
import stat
from pathlib import Path

from pgfs.model import limits, names
from pgfs.transfer.directory_cursor import DirectoryCursor

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1
_libc = ctypes.CDLL(None, use_errno=True)


def _sibling(path: Path, suffix: str, prefix: str = "") -> Path:
    """A path in the same directory. The original name is shortened if the new one would be too long."""
    stem = os.fsencode(path.name)[: limits.MAX_NAME_BYTES - len(prefix + suffix)]
    return path.with_name(prefix + os.fsdecode(stem) + suffix)


def unused_sibling(path: Path, suffix: str) -> Path:
    """The path with `suffix` appended, and with a number after that if the name is taken."""
    places = (_sibling(path, numbered) for numbered in names.numbered(suffix))
    return next(place for place in places if not os.path.lexists(place))


def temporary_sibling(path: Path) -> Path:
    """A hidden, random name beside `path`, for a copy that is not complete yet."""
    return _sibling(path, f".pgfs-partial-{secrets.token_hex(4)}", ".")


def rename_no_replace(old: Path, new: Path) -> None:
    """Renames `old`, or raises FileExistsError if `new` exists."""
    if _libc.renameat2(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), _RENAME_NOREPLACE):
        code = ctypes.get_errno()
        if code in (errno.EINVAL, errno.ENOSYS):  # a filesystem without that flag
            if not os.path.lexists(new):
                return os.rename(old, new)
            code = errno.EEXIST
        raise OSError(code, os.strerror(code), os.fspath(new))
    return None


def sync_filesystem(descriptor: int) -> None:
    """Syncs a whole filesystem. It raises if any write there has failed since the descriptor was opened."""
    if _libc.syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def is_empty(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        return not any(entries)


def remove_tree(top: Path) -> None:
    """Removes a directory that pgfs was writing. Unlike shutil.rmtree, it handles any permissions and any depth."""
    if not os.path.lexists(top):
        return
    os.chmod(top, 0o700)
    directories = [b""]
    with DirectoryCursor(top) as cursor:
        for path in directories:  # the loop appends the subdirectories that it finds
            directory = cursor.at(path)
            for name in map(os.fsencode, os.listdir(directory)):
                if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
                    os.chmod(name, 0o700, dir_fd=directory)
                    directories.append(path + b"/" + name)
                else:
                    os.unlink(name, dir_fd=directory)
        for path in reversed(directories[1:]):
            directory, name = cursor.parent_and_name(path)
            os.rmdir(name, dir_fd=directory)
    os.rmdir(top)
