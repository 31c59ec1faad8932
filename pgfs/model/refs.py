"""A ref as it travels from a command to the database."""

import os
import time
from datetime import UTC, datetime

import msgspec

from pgfs.model import paths


class Ref(msgspec.Struct, frozen=True):
    """A ref's text, with the caller's clock and time zone, which give "14:03" and "10m ago" their meaning."""

    text: str
    present: datetime
    zone: str | None
    offset: int

    @classmethod
    def here(cls, text: str) -> "Ref":
        return cls(paths.storable(text), datetime.now(UTC), local_zone(), time.localtime().tm_gmtoff)


def spelled_as(given: Ref | None, text: str) -> Ref:
    """A Ref with this text, and with the clock and zone of `given` if there is one."""
    return msgspec.structs.replace(given, text=text) if given else Ref.here(text)


def local_zone() -> str | None:
    named = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if named.startswith("/"):
        named = os.path.realpath(named).partition("zoneinfo/")[2]
    return paths.storable(named) or None
