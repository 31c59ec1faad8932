"""The file objects that open() returns."""

import io
import os
import sys
import traceback
import warnings
from contextlib import suppress
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from pgfs.api.edits.open_edits import Upload
from pgfs.api.stored_file import StoredFile
from pgfs.fsspec.os_errors import as_os_errors
from pgfs.fsspec.transactions import Changes
from pgfs.model.versions import spell

_CLOSING_REGARDLESS = ("fsspec", "pandas", "pyarrow")
"""Their `with` blocks call close(), and do not pass an exception on to the file."""


class Reader(AbstractBufferedFile):
    """Reads the version that the file had when it was opened, also after pickling or a fork."""

    def __init__(
        self, fs: AbstractFileSystem, path: str, file: StoredFile, details: dict[str, Any], **options: Any
    ) -> None:
        self._file, self._pid, self.details = file, os.getpid(), details
        self.version = spell(file.version)
        """A ref for the tree that this file reads."""
        super().__init__(fs, path, "rb", **{"cache_type": "none"} | options | {"size": details["size"]})

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.fs, self.path, self.version, self.loc)

    def _stored(self) -> StoredFile:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        if self._pid != os.getpid():
            self._file, self._pid = _reopen(self.fs, self.path, self.version, 0)._file, os.getpid()
        return self._file

    def _fetch_range(self, start: int, end: int) -> bytes:
        with as_os_errors():
            return self._stored().read(start, end - start)

    def readline(self, size: int | None = -1) -> bytes:
        """fsspec's own reads a whole block for each line."""
        with as_os_errors():
            line = self._stored().line(self.loc)
        line = line if size is None or size < 0 else line[:size]
        self.loc += len(line)
        return line

    def readlines(self, hint: int = -1) -> list[bytes]:
        return io.IOBase.readlines(self, hint)

    def close(self) -> None:
        super().close()
        self._file.forget_blocks()


def _reopen(fs: AbstractFileSystem, path: str, version: str, position: int) -> Reader:
    file: Reader = fs.open(path, version=version)
    file.seek(position)
    return file


class Writer(AbstractBufferedFile):
    """Stores content as it arrives. The branch gets all of it when the file is closed, or none after a failure.

    `own` holds the file's edit, unless that belongs to a transaction.
    """

    def __init__(
        self, fs: AbstractFileSystem, path: str, mode: str, upload: Upload, own: Changes | None, autocommit: bool
    ) -> None:
        self._upload: Upload | None = upload
        self._own, self._pid, self._earlier_error = own, os.getpid(), sys.exception()
        super().__init__(fs, path, mode, autocommit=autocommit)
        self.loc = upload.start

    def write(self, data: Any) -> int:
        if self._upload is None:
            raise ValueError("I/O operation on closed file.")
        view = memoryview(data)
        with as_os_errors():
            self._upload.add(view.cast("B") if view.nbytes and view.c_contiguous else memoryview(view.tobytes()))
        self.loc += view.nbytes
        return view.nbytes

    def flush(self, force: bool = False) -> None:
        """Does nothing, since no part of a file appears before the whole."""

    def close(self) -> None:
        upload, self._upload, self.closed = self._upload, None, True
        if upload is None:
            return
        if (error := sys.exception()) and error is not self._earlier_error and _is_leaving_a_block(error):
            self.discard()
            return
        try:
            with as_os_errors():
                upload.finish()
        except BaseException:
            self.discard()
            raise
        if self.autocommit:
            self.commit()

    def commit(self) -> None:
        self.close()
        if self._own:
            self._own.end(commit=True)

    def discard(self) -> None:
        self._upload, self.closed = None, True
        if self._own:
            self._own.end(commit=False)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.discard() if kind else self.close()

    def __del__(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        if sys.is_finalizing():
            warnings.warn(f"{self.path} was never closed, so it was not written.", RuntimeWarning, stacklevel=1)
        elif self._upload and self.loc == self._upload.start:  # as pyarrow leaves it if it cannot begin to write
            self.discard()
            warnings.warn(f"{self.path} was never closed, so it was not emptied.", RuntimeWarning, stacklevel=1)
        else:
            self.close()


def _is_leaving_a_block(error: BaseException) -> bool:
    """Whether this call comes from the end of a library's `with` block that the error is leaving.

    A close() in the user's own `except` or `finally` does not: what they wrote there is meant to be kept.
    """
    handler = error.__traceback__ and error.__traceback__.tb_frame
    return any(
        frame.f_back is handler
        and frame.f_code.co_name == "__exit__"
        and frame.f_globals.get("__name__", "").partition(".")[0] in _CLOSING_REGARDLESS
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class CompressingWriter(io.BufferedIOBase):
    """Most compressors would not close the Writer below them, and none would discard it after an exception."""

    def __init__(self, compressor: IO[bytes], writer: Writer) -> None:
        self._compressor, self._writer = compressor, writer

    @property
    def closed(self) -> bool:
        return bool(self._writer.closed)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._compressor.write(data)

    def close(self) -> None:
        if not self.closed:
            with self._writer:
                self._compressor.close()

    def commit(self) -> None:
        self.close()
        self._writer.commit()

    def discard(self) -> None:
        self._writer.discard()
        with suppress(ValueError):  # it writes its trailer to a closed file
            self._compressor.close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.discard() if kind else self.close()


class TextWriter(io.TextIOWrapper):
    def __init__(self, binary: Any, **options: Any) -> None:
        super().__init__(binary, **options)
        self._binary = binary

    def commit(self) -> None:
        self.close()
        self._binary.commit()

    def discard(self) -> None:
        self._binary.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.discard() if kind else self.close()
