"""Steps on a disk that must not replace anything, or must outlast a power cut."""

import ctypes
import errno
import os
import secrets
import stat
from pathlib import Path

from pgfs.model import limits, names
from pgfs.transfer.directory_cursor import DirectoryCursor

_HERE, _NO_REPLACE = -100, 1
_libc = ctypes.CDLL(None, use_errno=True)


def _sibling(path: Path, suffix: str, prefix: str = "") -> Path:
    stem = os.fsencode(path.name)[: limits.MAX_NAME_BYTES - len(prefix + suffix)]
    return path.with_name(prefix + os.fsdecode(stem) + suffix)


def unused_sibling(path: Path, suffix: str) -> Path:
    places = (_sibling(path, numbered) for numbered in names.numbered(suffix))
    return next(place for place in places if not os.path.lexists(place))


def temporary_sibling(path: Path) -> Path:
    return _sibling(path, f".pgfs-partial-{secrets.token_hex(4)}", ".")


def rename_no_replace(old: Path, new: Path) -> None:
    if _libc.renameat2(_HERE, os.fsencode(old), _HERE, os.fsencode(new), _NO_REPLACE):
        code = ctypes.get_errno()
        if code in (errno.EINVAL, errno.ENOSYS):  # a filesystem without that flag
            if not os.path.lexists(new):
                return os.rename(old, new)
            code = errno.EEXIST
        raise OSError(code, os.strerror(code), os.fspath(new))
    return None


def sync_filesystem(descriptor: int) -> None:
    """Also reports the writes that failed since the descriptor was opened."""
    if _libc.syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def is_empty(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        return not any(entries)


def remove_tree(draft: Path) -> None:
    """Removes a directory that pgfs was writing, whatever its modes and its depth."""
    if not os.path.lexists(draft):
        return
    os.chmod(draft, 0o700)
    directories = [b""]
    with DirectoryCursor(draft) as cursor:
        for path in directories:  # it grows as it is read
            directory = cursor.at(path)
            for name in map(os.fsencode, os.listdir(directory)):
                if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
                    os.chmod(name, 0o700, dir_fd=directory)
                    directories.append(path + b"/" + name)
                else:
                    os.unlink(name, dir_fd=directory)
        for path in reversed(directories[1:]):
            directory, name = cursor.beside(path)
            os.rmdir(name, dir_fd=directory)
    os.rmdir(draft)
