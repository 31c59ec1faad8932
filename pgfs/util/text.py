"""Formats text for people. safe() escapes control characters, so that stored text cannot control a terminal."""

import re
from collections.abc import Sequence
from datetime import datetime

UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDTH = 70


def safe(text: object, keep: str = "") -> str:
    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character in keep:
            return character
        return (
            f"\\x{ord(character) & 0xFF:02x}" if character >= "\udc80" else character.encode("unicode_escape").decode()
        )

    return UNPRINTABLE.sub(escape, str(text))


def moment(at: datetime | None, precise: bool = False) -> str:
    """A time in the local zone, in a form that is also valid as a ref."""
    try:
        return (
            at.astimezone().replace(tzinfo=None).isoformat(" ", "microseconds" if precise else "seconds") if at else "-"
        )
    except (OverflowError, ValueError):
        return "-"


def count(number: int, noun: str) -> str:
    plural = (noun[:-1] + "ie" if noun.endswith("y") and noun[-2:-1] not in "aeiou" else noun) + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def listed(names: Sequence[object], most: int) -> str:
    """The first few, as in "a, b and 3 more"."""
    return ", ".join(map(str, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)


def age(seconds: float) -> str:
    """Rounded down, in the largest unit of which there are two."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return count(int(seconds // length), unit)
    return count(max(int(seconds), 0), "second")


def shortened(text: str) -> str:
    """Collapses whitespace, and cuts the text to fit in part of a line."""
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def hinted(cause: str, hint: str | None) -> str:
    """Joins a cause and its hint into one line for display. Do not parse the result."""
    return f"{cause} Hint: {hint}" if hint else cause
