"""Opens the files and streams that backups are written to and read from."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from pgfs.errors import PgfsError, UsageError
from pgfs.model import paths
from pgfs.store import local_files
from pgfs.transfer import durable_io
from pgfs.transfer.backup.frames import FrameReader, require_order
from pgfs.transfer.directory_cursor import file_error

Source = str | os.PathLike[str] | IO[bytes]


def path_of(source: Source) -> str | None:
    return paths.storable(os.path.abspath(source)) if isinstance(source, str | os.PathLike) else None


@contextlib.contextmanager
def reading(sources: Sequence[Source]) -> Iterator[list[FrameReader]]:
    """Opens the backups and reads their headers. Raises unless each follows the one before it."""
    if not sources:
        raise UsageError("No backup was named.", "give a full backup, and then any incremental backups")
    with contextlib.ExitStack() as held:
        readers = []
        for source in sources:
            try:
                file = held.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
            except OSError as error:
                raise PgfsError(
                    f"Cannot read {path_of(source)}: {error.strerror}.", "name a file that pgfs backup wrote"
                ) from None
            if file.isatty():
                raise UsageError("A backup cannot be read from a terminal.", "name a file, or use a pipe")
            readers.append(FrameReader(file, path_of(source)))
        require_order(readers)
        yield readers


@contextlib.contextmanager
def writing(destination: Source) -> Iterator[IO[bytes]]:
    """Yields the stream to write a backup to. A new file gets its name only once it is complete and synced."""
    try:
        with _opened(Path(destination)) if isinstance(destination, str | os.PathLike) else _given(destination) as file:
            if file.isatty():
                raise UsageError("A backup is not written to a terminal.", "pgfs backup FILE, or use a pipe")
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise file_error(
            "write", Path(path_of(destination) or "the backup"), b"", error, "choose another place"
        ) from None


@contextlib.contextmanager
def _given(file: IO[bytes]) -> Iterator[IO[bytes]]:
    yield file
    with contextlib.suppress(io.UnsupportedOperation):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            os.fsync(file.fileno())


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.is_fifo() or path.is_char_device():
        with path.open("wb") as file:
            yield file
        return
    if os.path.lexists(path):
        raise PgfsError(f"{path_of(path)} exists, and a backup never overwrites a file.", "give a new name")
    draft = durable_io.temporary_sibling(path)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            os.fsync(file.fileno())
        durable_io.rename_no_replace(draft, path)
        local_files.sync_names(path.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
