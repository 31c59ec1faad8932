"""The warning that the disk of PGFS_HOME is nearly full."""

import contextlib

from pgfs.cli import output
from pgfs.errors import PgfsError
from pgfs.model.disk_usage import DiskWarning

_SECONDS = 3
_SILENT = frozenset({"status", "health", "du", "metrics", "mcp", "completion", "--help", "-h", "--version"})
"""These commands print the warning themselves, or their output is not read by a person."""


def note(warning: DiskWarning | None) -> None:
    if warning:
        output.note(f"warning: {warning.cause}")
        output.note(f"hint: {warning.hint}")


def warn_after(arguments: list[str]) -> None:
    """Prints the warning, if there is one, after a command has run. It never makes the command fail."""
    if arguments and _SILENT.isdisjoint(arguments):
        from pgfs.api import disk

        with contextlib.suppress(PgfsError, OSError, KeyboardInterrupt, output.ClosedPipe):
            note(disk.warning(_SECONDS, accepts_stale=True))
