"""Stray files: what programs write into a mount point while nothing is mounted on it.

pgfs leaves that directory without write permission. But root ignores that, and fusermount3 needs it for a moment.
Strays are only ever renamed while a program may have them open, so that what it writes later is kept too.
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


def make_bare(path: Path) -> None:
    path.mkdir(_BARE_MODE, exist_ok=True)  # a program that misses its directory may have made it again
    path.chmod(_BARE_MODE)


def is_bare(path: Path) -> bool:
    """Whether the directory is as pgfs leaves a mount point, with room beside it. Files in any other are the user's."""
    return not path.stat().st_mode & 0o222 and os.access(path.parent, os.W_OK)


@contextlib.contextmanager
def beneath(path: Path) -> Iterator[Callable[[], Path | None]]:
    """Enter it before mounting. What it gives moves the strays that the mount hides, and returns where to."""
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
    """Renames a directory to the mount point's path, and brings the strays in. Returns where the rest are."""
    moved: list[Path] = []
    while True:
        try:
            os.rename(directory, path)  # it replaces only an empty directory
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or len(moved) == _ATTEMPTS or not (moved or is_bare(path)):
                raise
            durable_io.rename_no_replace(path, aside := durable_io.unused_sibling(path, _SUFFIX))
            moved.append(aside)
        else:
            for aside in moved:
                with contextlib.suppress(OSError):
                    aside.chmod(0o700)
            return [aside for aside in moved if not bring_in(aside, path)]


def bring_in(aside: Path, project: Path) -> bool:
    """Moves the strays into the project, as far as that is safe. Returns whether none is left."""
    _bring_in(aside, project, {occupant.holder.path for occupant in directory_users.of(aside)})
    return not os.path.lexists(aside)


def _bring_in(source: Path, target: Path, in_use: set[str]) -> None:
    """Their writer saw an empty directory. So a stray replaces nothing: it may be a log's last line, or a new database.

    And a name that extends one that stays out does so too: a stray dev.db-wal would corrupt the project's dev.db.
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
    """To another filesystem. It stays if it has changed meanwhile, or is neither a file nor a symbolic link."""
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
    """A command that fails makes no report."""
    if isinstance(error, PgfsError):
        error.cause = " ".join([error.cause, *sentences])
        error.args = (error.cause,)
