"""Reads and replaces the small files that belong to the user."""

import contextlib
import errno
import os
import stat
from pathlib import Path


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


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def missing(path: Path) -> list[Path]:
    """What `replace` would make."""
    return [each for each in (real(path), *real(path).parents) if not os.path.lexists(each)]


def replace(path: Path, content: bytes) -> None:
    """Atomically. A symlink stays one, and the file keeps its mode and, if that is allowed, its owner."""
    path = real(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = path.with_name(f".{path.name}.{os.urandom(4).hex()}"), path.stat() if path.exists() else None
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with open(descriptor, "wb") as file:
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        draft.rename(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
