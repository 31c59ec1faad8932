"""Reads and replaces the small files that belong to the user."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from pgfs.errors import PgfsError
from pgfs.util import atomic_files


def read(path: Path) -> bytes | None:
    """None if it is not there."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would wait for a writer
    except FileNotFoundError:
        return None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        with open(descriptor, "rb", closefd=False) as file:
            return file.read()
    finally:
        os.close(descriptor)


def read_settings(path: Path) -> bytes | None:
    try:
        return read(path)
    except OSError as error:
        raise PgfsError(f"Cannot read {path}: {error.strerror}.", "make it a file that you can read") from None


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def missing(path: Path) -> list[Path]:
    """What `replace` would make."""
    return [each for each in (real(path), *real(path).parents) if not os.path.lexists(each)]


def replace(path: Path, content: bytes) -> None:
    """Atomically. A symlink stays one, and the file keeps its mode and, if that is allowed, its owner."""
    path = real(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    with atomic_files.replacing(path, sync=True, mode=0o600 if old else 0o666) as file:
        if old:
            with contextlib.suppress(PermissionError):
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        file.write(content)
