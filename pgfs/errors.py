"""The errors that users see. Each has a cause, in one sentence, and a hint that says what to do next."""

import errno


class PgfsError(Exception):
    """The base of all of them. A command prints `cause` and `hint`, and exits with `exit_status`."""

    exit_status = 1

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint


class UsageError(PgfsError):
    exit_status = 2


class ConflictError(PgfsError):
    """The change cannot be made as asked, and nothing was changed."""

    exit_status = 3


class StaleError(ConflictError):
    """A tree has changed since the dry run that returned the given `expect`."""


class RefusedError(PgfsError):
    """The policy, a supervisor or the token does not allow it, and nothing was changed."""

    exit_status = 3


class QuotaError(RefusedError):
    """The workspace has reached its quota, and no file was changed."""


class DiskLimitError(RefusedError):
    """The change would take disk space that the private server needs, and no file was changed."""


class UnavailableError(PgfsError):
    """The database did not answer, or has no room. The same call may work later."""


class NoRoomError(UnavailableError):
    """The database's disk is full."""


class ThinnedError(PgfsError):
    """gc has removed the history that the call needs."""


class LockedError(PgfsError):
    """The call needs the key of an encrypted workspace, and the key is missing or wrong."""


class DamageError(PgfsError):
    """Stored data is corrupt: it differs from what was written."""


class PathError(PgfsError, OSError):
    """A path does not fit the call. As for the functions of `os`, `errno` says why, and so may a built-in subclass."""


class _NotFoundError(PathError, FileNotFoundError): ...


class _ExistsError(PathError, FileExistsError): ...


class _IsADirectoryError(PathError, IsADirectoryError): ...


class _NotADirectoryError(PathError, NotADirectoryError): ...


_PATH_ERRORS = {
    errno.ENOENT: _NotFoundError, errno.EEXIST: _ExistsError,
    errno.EISDIR: _IsADirectoryError, errno.ENOTDIR: _NotADirectoryError,
}  # fmt: skip


def path_error(code: int, cause: str, hint: str) -> PathError:
    error = _PATH_ERRORS.get(code, PathError)(cause, hint)
    error.errno = code
    return error


class CommandNotExecutableError(PgfsError):
    exit_status = 126


class CommandNotFoundError(PgfsError):
    exit_status = 127


def of_system(error: OSError) -> PgfsError:
    """Wraps an OSError that no more specific handler has caught."""
    return PgfsError(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", "pgfs doctor")
