"""The names of workspaces, branches and savepoints."""

import itertools
from collections.abc import Iterator

from pgfs.errors import UsageError

MAIN = "main"
MAX_LENGTH = 128
_SEPARATORS = "/@"


def validate(name: str, what: str) -> None:
    if not name or name != name.strip() or name.startswith("-") or name in (".", ".."):
        fault = "must not be empty, be . or .., begin with - or a space, or end with a space"
    elif len(name) > MAX_LENGTH:
        fault = f"may have at most {MAX_LENGTH} characters"
    elif not name.isprintable() or any(separator in name for separator in _SEPARATORS):
        fault = "must be printable text without / or @"
    else:
        return
    raise UsageError(f"The name of a{'n' * (what[0] == 'a')} {what} {fault}.", f"use a name such as {derive(name)}")


def derive(text: str) -> str:
    """A valid name that resembles the text, with room for a number at its end."""
    kept = "".join(c if c.isprintable() and c not in _SEPARATORS else "-" for c in text)
    return kept[: MAX_LENGTH - 8].strip(" -.") or "work"


def numbered(stem: str) -> Iterator[str]:
    """Yields stem, stem-2, stem-3 and so on, for finding a name that is free."""
    yield stem
    yield from (f"{stem}-{number}" for number in itertools.count(2))


def split(spelled: str) -> tuple[str, str]:
    """Parses WORKSPACE[/BRANCH]."""
    workspace, slash, branch = spelled.partition("/")
    validate(workspace, "workspace")
    if slash:
        validate(branch, "branch")
    return workspace, branch or MAIN
