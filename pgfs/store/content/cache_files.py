"""The files of the disk cache, in PGFS_HOME/cache/WORKSPACE/STAMP/. disk_cache.py explains entries and stamps.

All mounts of the machine share these files, and any file may be removed at any time. The file cache/lock serializes the
writers, and holds the number of bytes in use.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from pgfs import config
from pgfs.store.locks import locked

_NAME, _TRASH = "cache", "trash-"
_DISK_BLOCK = 4096
_KEPT_BY_SWEEP = 0.8
_REMOVALS = 5


def top() -> Path:
    return config.home() / _NAME


def create(workspace_key: str, stamp: str) -> Path:
    directory = config.private_directory(_NAME) / workspace_key / stamp
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def drop(workspace_key: str, but: str | None = None) -> None:
    """Removes a workspace's entries, except those with the stamp `but`. Raises OSError if any cannot be removed."""
    directory = top() / workspace_key
    for outdated in [directory] if but is None else [path for path in _children(directory) if path.name != but]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            outdated.rename(top() / f"{_TRASH}{os.urandom(8).hex()}")  # now no mount can add to it
    _empty_trash()


def add(directory: Path, entries: Mapping[str, bytes], limit: int, least_free: int) -> None:
    """Writes the entries that fit, after evicting old ones if need be.

    It never creates `directory`, so a late write cannot bring back content that drop() has removed.
    """
    with locked(top() / "lock"):
        wanted = sum(_on_disk(len(data)) for data in entries.values())
        used, allowed = used_bytes(), limit
        if used is None or used + wanted > limit or _free() - wanted < least_free:
            used, allowed = _sweep(limit, least_free, wanted)
        fitting = {}
        for name, data in entries.items():
            if used + _on_disk(len(data)) <= allowed:
                used += _on_disk(len(data))
                fitting[name] = data
        _note_used(used)  # before writing, so a crash leaves the count too high and not too low
        for name, data in fitting.items():
            _write(f"{directory}/draft", data)
            os.rename(f"{directory}/draft", f"{directory}/{name}")


def give_way(limit: int, least_free: int) -> None:
    """Shrinks the cache if other files have filled the disk, or if the limit has been lowered."""
    if (used := used_bytes()) and (used > limit or _free() < least_free):
        with locked(top() / "lock"):
            _note_used(_sweep(limit, least_free, 0)[0])


def _sweep(limit: int, least_free: int, wanted: int) -> tuple[int, int]:
    """Evicts the least recently used entries. Returns the bytes that remain, and the most that the cache may use."""
    _empty_trash()
    entries = sorted(_entries(), reverse=True)
    used = sum(size for _, size, _ in entries)
    allowed = min(limit, used + _free() - least_free)
    while entries and used + wanted > allowed * _KEPT_BY_SWEEP:
        _, size, path = entries.pop()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        used -= size
    return used, allowed


def _entries() -> Iterator[tuple[float, int, str]]:
    for directory in top().glob("*/*"):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):
                    found = entry.stat(follow_symlinks=False)
                    yield found.st_mtime, _on_disk(found.st_size), entry.path


def _empty_trash() -> None:
    for trash in top().glob(f"{_TRASH}*"):
        for _ in range(_REMOVALS):  # another process may be removing it too, or finishing one last write
            shutil.rmtree(trash, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(trash)


def _children(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def used_bytes() -> int | None:
    """An upper bound on the cache's size, or None if unknown. Replaced and dropped entries count until a sweep."""
    try:
        return int((top() / "lock").read_bytes())
    except (OSError, ValueError):
        return None


def _note_used(used: int) -> None:
    with (top() / "lock").open("r+b", buffering=0) as file:
        file.write(b"%20d" % used)
        file.truncate()


def _write(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb", buffering=0) as file:
        file.write(data)


def _free() -> int:
    disk = os.statvfs(top())
    return disk.f_bavail * disk.f_frsize


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK
