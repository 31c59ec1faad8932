"""Turns pgfs's errors into the OSErrors that users of fsspec catch."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from pgfs import errors

_NUMBERS = {
    errors.UsageError: errno.EINVAL,
    errors.ConflictError: errno.EBUSY,
    errors.QuotaError: errno.EDQUOT,
    errors.DiskLimitError: errno.ENOSPC,
    errors.NoRoomError: errno.ENOSPC,
    errors.RefusedError: errno.EACCES,
    errors.LockedError: errno.EACCES,
}
ABSENCE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EXDEV)
"""Only these mean that a path does not exist. After any other error, nobody knows."""


@contextmanager
def as_os_errors() -> Iterator[None]:
    """The OSError has the cause and the hint in its text, and the PgfsError as its `__cause__`."""
    try:
        yield
    except errors.PgfsError as error:
        raise OSError(_number(error), f"{error.cause}\nhint: {error.hint}") from error


def _number(error: errors.PgfsError) -> int:
    if isinstance(error, errors.PathError) and error.errno:
        return error.errno
    return next((_NUMBERS[kind] for kind in type(error).__mro__ if kind in _NUMBERS), errno.EIO)
