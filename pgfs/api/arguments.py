"""Checks of the arguments that several services take."""

from collections.abc import Sequence

from pgfs.errors import UsageError
from pgfs.model import paths

_LAST_STEP = 2**63 - 1


def checked_steps(numbers: tuple[int, ...]) -> tuple[int, ...]:
    for number in numbers:
        if not isinstance(number, int) or not 0 < number <= _LAST_STEP:
            raise UsageError(f"{number!r} is not the number of a step.", "pgfs steps lists them")
    return numbers


def spelled_task(task: int | str) -> str:
    """A task's number or "last", as the database takes it. The database also checks it."""
    return paths.storable(str(task)).strip().removeprefix("task:")


def checked_limit(limit: int | None) -> int | None:
    if limit is not None and limit < 0:
        raise UsageError("A limit cannot be negative.", "leave it out to get everything")
    return limit and min(limit, 1 << 62)


def require_words(command: Sequence[str]) -> None:
    """Checks a command line, which must be a list of words and not one string."""
    if isinstance(command, str) or not command or any("\0" in word for word in command):
        raise UsageError("A command is a list of words, without NUL.", "pgfs run -- CMD [ARGUMENT...]")
