"""The parts of pgfs whose libraries are installed only when they are asked for."""

from collections.abc import Iterator
from contextlib import contextmanager

from pgfs.errors import PgfsError


@contextmanager
def needing(extra: str, feature: str) -> Iterator[None]:
    """For the block that imports them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "pgfs").partition(".")[0] == "pgfs":
            raise
        raise PgfsError(
            f"{feature} needs the extra pgfs[{extra}], which is not installed.",
            f"install pgfs again with it; in a checkout: pip install '.[{extra}]'",
        ) from None
