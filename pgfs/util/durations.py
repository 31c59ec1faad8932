"""Lengths of time, as people write them."""

import re

from pgfs.errors import UsageError

LONGEST = 100 * 365 * 86400

_UNITS = {
    spelling: length
    for length, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"[0-9]++(?:\.[0-9]++)?"
_TERM = rf"({_NUMBER})\s*+([a-z]++)\s*+"


def seconds(text: str) -> float:
    """Parses "90s", "1h30m", "7 days" or a bare number. The caller must handle "off"."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    terms = re.findall(_TERM, spelled) if re.fullmatch(f"(?:{_TERM})+", spelled) else []
    if not terms or any(unit not in _UNITS for _, unit in terms):
        raise UsageError(f"{text!r} is not a duration.", "write it like 90s, 2m, 1h30m or 7d")
    total = sum(float(number) * _UNITS[unit] for number, unit in terms)
    if total > LONGEST:
        raise UsageError(f"{text!r} is more than 100 years.", "give a shorter duration")
    return total


def spell(length: float) -> str:
    """In the largest unit that is exact."""
    unit, size = next(
        ((u, n) for u, n in (("d", 86400), ("h", 3600), ("m", 60)) if length and not length % n), ("s", 1)
    )
    return f"{length / size:.10g}{unit}"
