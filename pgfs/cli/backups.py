"""What `backup` and `drill` share."""

import sys
from collections.abc import Sequence
from typing import IO

from pgfs.cli.options import place
from pgfs.errors import UsageError


def sources(names: Sequence[str]) -> list[str | IO[bytes]]:
    if names.count("-") > 1:
        raise UsageError("Only one backup can come from stdin.", "name the others as files")
    return [sys.stdin.buffer if name == "-" else place().path(name, "The name of a backup") for name in names]
