"""Rescues stray files: those that programs write into a mount point while nothing is mounted on it.

pgfs keeps an unmounted mount point *bare*: empty, and without write permission. Strays can appear anyway, because root
ignores permissions, and fusermount3 needs write permission for a moment. A stray that a program may have open is only
renamed, never copied, so that the program's later writes are kept too.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote

from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.store import local_files
from pgfs.transfer import directory_users, durable_io

_SUFFIX = ".pgfs-stray"
_BARE_MODE = 0o555
_ATTEMPTS = 10
_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)  # rename(2) may give either, depending on the filesystem


def make_bare(path: Path) -> None:
    path.mkdir(_BARE_MODE, exist_ok=True)  # a running program may have recreated its missing directory
    path.chmod(_BARE_MODE)


def is_bare(path: Path) -> bool:
    """Whether the directory has no write permission, as pgfs leaves a mount point, and its parent is writable.

    Only then do its files count as strays. The files in any other directory are the user's own.
    """
    return not path.stat().st_mode & 0o222 and os.access(path.parent, os.W_OK)


@contextlib.contextmanager
def beneath(path: Path) -> Iterator[Callable[[], Path | None]]:
    """Enter this before mounting on `path`. It opens the directory that the mount will hide.

    It yields a function to call after mounting, which moves any strays to a new sibling directory, and returns that.
    """
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def set_aside() -> Path | None:
        if not (names := os.listdir(directory)):
            return None
        aside, mode = durable_io.unused_sibling(path, _SUFFIX), stat.S_IMODE(os.fstat(directory).st_mode)
        try:
            aside.mkdir(0o700)
            os.fchmod(directory, mode | stat.S_IWUSR)
            try:
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(name, aside / name, src_dir_fd=directory)
            finally:
                os.fchmod(directory, mode)
        except OSError as error:
            raise PgfsError(
                f"{path} is mounted, but hides files that cannot be moved to {aside}: {error.strerror}.",
                f"pgfs unmount {quote(str(path))}, and move them out",
            ) from None
        return aside

    try:
        yield set_aside
    finally:
        os.close(directory)


def replace_bare(directory: Path, path: Path) -> list[Path]:
    """Renames `directory` to the bare mount point `path`, and moves any strays into it.

    It returns the sibling directories that hold the strays which could not be moved in.
    """
    moved: list[Path] = []
    while True:
        try:
            os.rename(directory, path)  # it replaces only an empty directory
        except OSError as error:
            if error.errno not in _NOT_EMPTY or len(moved) == _ATTEMPTS or not (moved or is_bare(path)):
                raise
            durable_io.rename_no_replace(path, aside := durable_io.unused_sibling(path, _SUFFIX))
            moved.append(aside)
        else:
            for aside in moved:
                with contextlib.suppress(OSError):
                    aside.chmod(0o700)
            return [aside for aside in moved if not bring_in(aside, path)]


def bring_in(aside: Path, project: Path) -> bool:
    """Moves the strays from `aside` into the project, as far as that is safe. Returns whether all were moved."""
    _bring_in(aside, project, {user.holder.path for user in directory_users.of(aside)})
    return not os.path.lexists(aside)


def _bring_in(source: Path, target: Path, in_use: set[str]) -> None:
    """Moves each stray that is not in use, and whose name is free in the project.

    A stray never replaces a file. Its writer saw an empty directory, so it may be just the last line of a log, or a
    new, empty database. If a stray stays out, so do those whose names start with its name: a stray dev.db-wal would
    corrupt the project's dev.db.
    """
    with contextlib.suppress(OSError):
        names = os.listdir(source)
        staying = tuple(
            name
            for name in names
            if not _is_directory(source / name)
            and (os.path.lexists(target / name) or paths.from_disk(source / name) in in_use)
        )
        for name in names:
            old, new = source / name, target / name
            with contextlib.suppress(OSError):
                if _is_directory(old):
                    with contextlib.suppress(FileExistsError):
                        new.mkdir(stat.S_IMODE(old.stat().st_mode))
                    if _is_directory(new):
                        _bring_in(old, new, in_use)
                elif not name.startswith(staying):
                    _move(old, new)
        if paths.from_disk(source) not in in_use:
            source.rmdir()


def _move(old: Path, new: Path) -> None:
    """Moves a file or a symlink, possibly to another filesystem. It stays where it is if it changes during the copy."""
    before, draft = old.lstat(), durable_io.temporary_sibling(new)
    if not (stat.S_ISREG(before.st_mode) or stat.S_ISLNK(before.st_mode)):
        return
    try:
        shutil.copy2(old, draft, follow_symlinks=False)
        if stat.S_ISREG(before.st_mode):
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        if old.lstat().st_ctime_ns == before.st_ctime_ns:
            durable_io.rename_no_replace(draft, new)
            local_files.sync_names(new.parent)
            old.unlink()
    finally:
        draft.unlink(missing_ok=True)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def warnings(path: Path, *places: Path | None) -> list[str]:
    return [
        f"A program wrote to {path} while it was not mounted. Those files are in {place}." for place in places if place
    ]


def add_warnings(error: BaseException, sentences: list[str]) -> None:
    """Appends the warnings to an error's message, since a command that fails has no report to put them in."""
    if isinstance(error, PgfsError):
        error.cause = " ".join([error.cause, *sentences])
        error.args = (error.cause,)
