"""The json driver: merges objects key by key, and keeps the file's formatting."""

import re
from codecs import BOM_UTF8

import msgspec

from pgfs.model.edits import Side
from pgfs.util.decoding import UNREADABLE

_DEEPEST = 100


class _Conflict(Exception):
    pass


def merge_json(base: bytes, ours: bytes, theirs: bytes, preferred: Side | None) -> bytes | None:
    """None if both sides changed the same value differently, or if a file is not valid JSON."""
    had, has, gets = (text.startswith(BOM_UTF8) for text in (base, ours, theirs))
    base, ours, theirs = (text.removeprefix(BOM_UTF8) for text in (base, ours, theirs))
    try:
        merged = _value(base.strip() or None, ours.strip(), theirs.strip(), preferred, 0)
    except (_Conflict, *UNREADABLE):
        return None
    return BOM_UTF8 * (gets if has == had else has) + (merged or b"") + ours[len(ours.rstrip()) :]


def _value(
    base: bytes | None, ours: bytes | None, theirs: bytes | None, preferred: Side | None, depth: int
) -> bytes | None:
    """None stands for a key that is absent."""
    b, o, t = (None if text is None else msgspec.json.format(text, indent=-1) for text in (base, ours, theirs))
    if t in (o, b):
        return ours
    if o == b:
        return theirs
    if ours and theirs and ours[:1] == theirs[:1] == (base or b"{")[:1] == b"{" and depth < _DEEPEST:
        return _object(base or b"{}", ours, theirs, preferred, depth + 1)
    if preferred is None:
        raise _Conflict
    return ours if preferred == "ours" else theirs


def _object(base: bytes, ours: bytes, theirs: bytes, preferred: Side | None, depth: int) -> bytes:
    b, o, t = (_members(text) for text in (base, ours, theirs))
    values = {key: _value(b.get(key), o.get(key), t.get(key), preferred, depth) for key in _order(list(o), list(t))}
    model = ours if o else theirs
    inside = model[1:-1]
    opening, closing = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
    match = re.match(rb'\s*"(?:[^"\\]|\\.)*"(\s*:\s*)', inside)
    colon = match[1] if match else b": "
    members = [msgspec.json.encode(key) + colon + value for key, value in values.items() if value is not None]
    comma = b"," + (opening or b" " * colon.endswith(b" "))
    return b"{" + opening + comma.join(members) + closing + b"}" if members else b"{}"


def _members(text: bytes) -> dict[str, bytes]:
    return {key: bytes(raw) for key, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()}


def _order(ours: list[str], theirs: list[str]) -> list[str]:
    """Sorted keys stay sorted. Otherwise each key that theirs added follows the key that it follows in theirs."""
    if ours == sorted(ours) and theirs == sorted(theirs):
        return sorted({*ours, *theirs})
    following: dict[str | None, list[str]] = {key: [] for key in (None, *ours)}
    last = None
    for key in theirs:
        if key in following:
            last = key
        else:
            following[last].append(key)
    return [key for anchor, rest in following.items() for key in (anchor, *rest) if key is not None]
