"""The value of `expect`, which makes a change apply only if the trees are still as a preview showed them."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode

from pgfs.errors import StaleError, UsageError
from pgfs.model import paths
from pgfs.model.versions import spell

_FORM = re.compile(r"v(\d{1,18})(?::v(\d{1,18}))?(?:\?(\S*))?")
_SHARED_INDEXES = (".db-shm", ".sqlite-shm", ".sqlite3-shm")  # they hold no data, and SQLite's readers write to them


class Reviewed(NamedTuple):
    """The trees that the console showed. A dry run's `expect` allows no later write at all; this allows some."""

    head: int
    source: int | None = None
    logs: tuple[str, ...] = ()
    """These files may grow at their ends."""
    waived: tuple[str, ...] = ()
    """At and below these paths, anything may change."""

    @property
    def expect(self) -> str:
        allowed = urlencode({"log": self.logs, "waived": self.waived}, doseq=True, safe="/")
        return f"{seen(self.head, self.source)}?{allowed}"

    def waiving(self, more: tuple[str, ...]) -> "Reviewed":
        return self._replace(waived=self.waived + more)

    def may_change(self, path: str) -> bool:
        return path in self.logs or self.is_waived(path)

    def is_waived(self, path: str) -> bool:
        return path.endswith(_SHARED_INDEXES) or any(paths.contains(top, path) for top in self.waived)


def seen(head: int, source: int | None = None) -> str:
    return ":".join(spell(version) for version in (head, source) if version)


def checked(expect: str | None) -> str | None:
    if expect is not None and not _FORM.fullmatch(expect.strip()):
        raise UsageError(f'"{expect}" is not a value that a dry run printed.', "--dry-run prints the value to give")
    return expect and expect.strip()


def reviewed(expect: str | None) -> Reviewed | None:
    """Parses the console's form of `expect`. Returns None for a dry run's."""
    match = _FORM.fullmatch(checked(expect) or "")
    if not match or match[3] is None:
        return None
    allowed = parse_qs(match[3])
    logs, waived = (tuple(allowed.get(name, ())) for name in ("log", "waived"))
    return Reviewed(int(match[1]), int(match[2]) if match[2] else None, logs, waived)


def require_current(expect: str | None, head: int, source: int | None = None) -> None:
    if expect is not None and expect.strip().partition("?")[0] != (present := seen(head, source)):
        raise StaleError(
            f"A tree has moved since the preview: it is at {present}, not {expect}, so nothing was changed.",
            "look again with --dry-run",
        )
