"""Paths as text, without losing a byte. pgfs_data.path_text spells them the same way."""

import re

_LOOKS_ESCAPED = re.compile(rb"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


def as_text(raw: bytes) -> str:
    r"""A byte that is not UTF-8 becomes \xNN, and a backslash that would read as such an escape \x5c."""
    if b"\\" in raw:
        raw = _LOOKS_ESCAPED.sub(rb"\\x5c", raw)
    return raw.decode("utf-8", "backslashreplace")


def as_bytes(text: str) -> bytes:
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode())


def storable(text: str) -> str:
    """Text from arguments or the environment, which may hold bytes that PostgreSQL would refuse."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace").replace("\0", r"\x00")
