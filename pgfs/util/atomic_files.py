"""Replaces a file in one step, so that a reader sees either the old content or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, *, sync: bool, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is renamed to `path` when the block ends, or removed if the block raises.

    With `sync`, the content is on the disk before the rename. The caller syncs the directory if the name must be too.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(descriptor)
        draft.rename(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
