"""A dry run names the trees that it saw. Given back as `expect`, it makes a change apply only to those."""

import re

from pgfs.errors import StaleError, UsageError
from pgfs.model.reports import spell


def seen(head: int, source: int | None = None) -> str:
    return ":".join(spell(version) for version in (head, source) if version)


def checked(expect: str | None) -> str | None:
    if expect is not None and not re.fullmatch(r"v\d+(:v\d+)?", expect.strip()):
        raise UsageError(f'"{expect}" is not what a dry run saw.', "--dry-run prints the value to give")
    return expect and expect.strip()


def require_current(expect: str | None, head: int, source: int | None = None) -> None:
    if expect is not None and expect.strip() != (present := seen(head, source)):
        raise StaleError(
            f"A tree has moved since the preview: it is at {present}, not {expect}, so nothing was changed.",
            "look again with --dry-run",
        )
