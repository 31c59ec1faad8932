"""Numbers of bytes, as people write them."""

import re

from pgfs.errors import UsageError

LARGEST = 1 << 60

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"([0-9]{{1,30}}(?:\.[0-9]{{1,30}})?) *(?:([{_PREFIXES}])(IB|I|B)?|B)?")


def parse(text: str) -> int:
    """As coreutils reads them: 10G and 10GiB are powers of 1,024, and 10GB is one of 1,000."""
    from fractions import Fraction  # every command needs this module, and few need that

    if not (match := _SIZE.fullmatch(text.strip().upper())):
        raise UsageError(f"{text!r} is not a size.", "write it like 500MiB, 10G or 1.5TB")
    number, prefix, suffix = match.groups()
    unit: int = (1000 if suffix == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    return int(Fraction(number) * unit)


def spell(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    power = next((n for n in range(1, len(_PREFIXES)) if round(size / 1024**n, 1) < 1024), len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB"
