"""Small local files that must survive a power cut, and that a newer pgfs may have written."""

import contextlib
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.store.private_server.disk_space import HomeDisk
from pgfs.util import atomic_files

T = TypeVar("T")

_FORMAT = 1
_LOG_BYTES = 4 << 20


class NewerFormatError(PgfsError):
    def __init__(self, path: str | Path) -> None:
        super().__init__(f"{paths.from_disk(path)} was written by a newer pgfs.", "upgrade pgfs")


class _Versioned(msgspec.Struct):
    format: int = 1


def read_json(path: Path, kind: type[T]) -> T:
    """Raises OSError, NewerFormatError, or one of the decoding errors in UNREADABLE."""
    content = path.read_bytes()
    if msgspec.json.decode(content, type=_Versioned).format > _FORMAT:
        raise NewerFormatError(path)
    return msgspec.json.decode(content, type=kind)


def replace(path: Path, content: bytes) -> None:
    """Replaces the file atomically, and syncs it to disk."""
    HomeDisk().make_room()
    with atomic_files.replacing(path, sync=True) as file:
        file.write(content)
    sync_names(path.parent)


def create(path: Path, content: bytes) -> None:
    """Fails if the file exists. The content is synced when this returns, but the name only after sync_names()."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()
            raise


def sync_names(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rotate_log(log: Path) -> None:
    """Renames a log that has grown large to NAME.old. A failure is ignored, since logging can go on in that file."""
    with contextlib.suppress(OSError):
        if log.stat().st_size > _LOG_BYTES:
            log.rename(log.with_suffix(".old"))
