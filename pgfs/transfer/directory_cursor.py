"""Reaches the directories below one, at any depth and never through a symlink."""

import os
from pathlib import Path
from typing import Self

from pgfs.errors import PgfsError

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class DirectoryCursor:
    def __init__(self, top: Path) -> None:
        self._top = os.open(top, _DIRECTORY)
        self._path, self._descriptor = b"", self._top

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._move(b"", self._top)
        os.close(self._top)

    def at(self, path: bytes) -> int:
        """A descriptor that is valid until the next call."""
        if path != self._path:
            if not path.startswith(self._path + b"/"):
                self._move(b"", self._top)
            for name in path[len(self._path) :].split(b"/")[1:]:
                self._move(self._path + b"/" + name, os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=self._descriptor))
        return self._descriptor

    def beside(self, path: bytes) -> tuple[int, bytes]:
        """The directory that the path is in, and its name there."""
        parent, _, name = path.rpartition(b"/")
        return self.at(parent), name

    def _move(self, path: bytes, descriptor: int) -> None:
        if self._descriptor != self._top:
            os.close(self._descriptor)
        self._path, self._descriptor = path, descriptor


def proc_path(directory: int, name: bytes) -> bytes:
    """For the calls that take no directory."""
    return b"/proc/self/fd/%d/%s" % (directory, name)


def file_error(verb: str, top: Path, path: bytes, error: OSError, hint: str) -> PgfsError:
    return PgfsError(f"Cannot {verb} {top}{os.fsdecode(path[:500])}: {error.strerror or error}.", hint)
