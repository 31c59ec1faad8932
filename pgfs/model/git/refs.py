"""The text of git's refs: packed-refs, reflogs and the stash."""

import re
from collections.abc import Callable, Container, Hashable

HEAD, STASH, BRANCHES, REMOTES = b"HEAD", b"refs/stash", b"refs/heads/", b"refs/remotes/"
SYMBOLIC = b"ref: "

Refs = dict[bytes, bytes]
"""Each ref's value by its full name: an object's id in hexadecimal, or SYMBOLIC and the name of another ref."""

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_PACKED = re.compile(rb"^(%s) (refs/[^\n]+)\n(?:\^%s\n)?" % (_ID, _ID), re.MULTILINE)
_LOGGED = re.compile(rb"%s (%s) .*?> (\d+) " % (_ID, _ID))


def is_id(value: bytes) -> bool:
    return bool(re.fullmatch(_ID, value))


def target_of(value: bytes | None) -> bytes | None:
    """The ref that a symbolic ref names."""
    return value.removeprefix(SYMBOLIC) if value and value.startswith(SYMBOLIC) else None


def resolved(refs: Refs, name: bytes) -> bytes | None:
    """None for a branch that has no commit yet."""
    value = refs.get(name)
    return refs.get(target) if (target := target_of(value)) else value


def short(name: bytes) -> bytes:
    return re.sub(rb"^refs/(heads/|tags/|remotes/)?", b"", name)


def unpacked(packed: bytes) -> Refs:
    return {name: value for value, name in _PACKED.findall(packed)}


def packed_without(packed: bytes, names: Container[bytes]) -> bytes:
    """It also drops lines that git could not read."""
    header = packed[: packed.find(b"\n") + 1] if packed.startswith(b"# pack-refs with:") else b""
    return header + b"".join(match[0] for match in _PACKED.finditer(packed) if match[2] not in names)


def merged_log(base: bytes, ours: bytes, theirs: bytes, removes: bool) -> bytes:
    """Adds the entries that theirs has added, in the order of their times. With `removes`, its removals count too."""
    return b"".join(_merged(base, ours, theirs, removes, lambda entry: entry.string[entry.start(1) :]))


def merged_stash(base: bytes, ours: bytes, theirs: bytes) -> tuple[bytes, bytes | None]:
    """The stash is a reflog, whose entries are told apart by their commits. Returns it, and the value of its ref."""
    lines, last = [], None
    for line in _merged(base, ours, theirs, True, lambda entry: entry[1]):
        _, commit, rest = line.split(b" ", 2)
        lines.append(b" ".join((last or b"0" * len(commit), commit, rest)))
        last = commit
    return b"".join(lines), last


def _merged(
    base: bytes, ours: bytes, theirs: bytes, removes: bool, key: Callable[[re.Match[bytes]], Hashable]
) -> list[bytes]:
    old, present, new = (
        {key(entry): entry for line in log.split(b"\n") if (entry := _LOGGED.match(line + b"\n"))}
        for log in (base, ours, theirs)
    )
    kept = {each: entry for each, entry in present.items() if not removes or each in new or each not in old}
    added = {each: entry for each, entry in new.items() if each not in old and each not in present}
    if not added:
        return [entry.string for entry in kept.values()]
    order = {each: position for position, each in enumerate(new)}  # times have only whole seconds
    entries = sorted((kept | added).items(), key=lambda pair: (int(pair[1][2]), order.get(pair[0], len(order))))
    return [entry.string for _, entry in entries]
