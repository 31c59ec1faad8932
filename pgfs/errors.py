"""Errors that are meant for people: one sentence with the cause, and what to do next."""


class PgfsError(Exception):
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
    """A tree has moved since the dry run whose `expect` was given."""


class RefusedError(PgfsError):
    """The policy, a supervisor or the token does not allow it, and nothing was changed."""

    exit_status = 3


class QuotaError(RefusedError):
    """The workspace has reached its quota, and no file was changed."""


class DiskLimitError(RefusedError):
    """It would take room that the private server needs, and no file was changed."""


class UnavailableError(PgfsError):
    """The database did not answer, or has no room. The same call may work later."""


class NoRoomError(UnavailableError):
    """The database's disk is full."""


class ThinnedError(PgfsError):
    """gc has removed what that needs."""


class LockedError(PgfsError):
    """That needs the key of an encrypted workspace, which is missing or wrong."""


class DamageError(PgfsError):
    """What is stored is not what was written."""


class CommandNotExecutableError(PgfsError):
    exit_status = 126


class CommandNotFoundError(PgfsError):
    exit_status = 127


def of_system(error: OSError) -> PgfsError:
    """For one that nothing more particular has caught."""
    return PgfsError(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", "pgfs doctor")
