"""Opens the directories below a top directory by descriptor, at any depth and without following symlinks."""

import os
from pathlib import Path
from typing import Self

from pgfs.errors import PgfsError

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class DirectoryCursor:
    """Keeps one directory of a tree open, and moves from there to the next.

    It opens one name at a time. So a path may be longer than PATH_MAX, and a symlink that replaces a directory during
    the transfer cannot lead out of the tree.
    """

    def __init__(self, top: Path) -> None:
        self._top = os.open(top, _DIRECTORY)
        self._path, self._descriptor = b"", self._top

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._move(b"", self._top)
        os.close(self._top)

    def at(self, path: bytes) -> int:
        """Returns a descriptor of the directory at `path`. It is valid until the cursor's next call."""
        if path != self._path:
            if not path.startswith(self._path + b"/"):
                self._move(b"", self._top)
            for name in path[len(self._path) :].split(b"/")[1:]:
                self._move(self._path + b"/" + name, os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=self._descriptor))
        return self._descriptor

    def parent_and_name(self, path: bytes) -> tuple[int, bytes]:
        """Returns a descriptor of the directory that contains `path`, and the last name of `path`."""
        parent, _, name = path.rpartition(b"/")
        return self.at(parent), name

    def _move(self, path: bytes, descriptor: int) -> None:
        if self._descriptor != self._top:
            os.close(self._descriptor)
        self._path, self._descriptor = path, descriptor


def proc_path(directory: int, name: bytes) -> bytes:
    """A path for a name in an open directory, for system calls that take no `dir_fd`, such as setxattr."""
    return b"/proc/self/fd/%d/%s" % (directory, name)


def file_error(verb: str, top: Path, path: bytes, error: OSError, hint: str) -> PgfsError:
    """The error to show when an action on `path` below `top` has failed."""
    return PgfsError(f"Cannot {verb} {top}{os.fsdecode(path[:500])}: {error.strerror or error}.", hint)
