"""One path's difference, in git's patch format."""

import io
import re
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from pgfs.model import paths
from pgfs.model.reports import Difference

if TYPE_CHECKING:
    import pygit2

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f-\xff]')
_NAMED_ESCAPES = {b"\t": rb"\t", b"\n": rb"\n", b'"': rb"\"", b"\\": rb"\\"}


class Side(msgspec.Struct, frozen=True):
    mode: int
    size: int
    content: bytes | None
    """None if it is too large to compare by line."""

    @property
    def is_binary(self) -> bool:
        return self.content is None or b"\0" in self.content[:8000]

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode)

    @property
    def git_mode(self) -> bytes:
        return b"120000" if stat.S_ISLNK(self.mode) else b"%06o" % self.mode


class Patch(msgspec.Struct, frozen=True):
    difference: Difference
    old: Side | None
    new: Side | None

    @property
    def is_binary(self) -> bool:
        return any(side.is_binary for side in (self.old, self.new) if side)

    def lines(self) -> Iterator[bytes]:
        """Nothing for what git has no patch for: directories, devices, FIFOs and sockets."""
        old, new = (side if side and side.has_content else None for side in (self.old, self.new))
        path = paths.as_bytes(self.difference.path)
        if old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode):
            yield from _file_patch(path, old, None)
            yield from _file_patch(path, None, new)
        elif old or new:
            yield from _file_patch(path, old, new)

    def counts(self) -> tuple[int, int]:
        """Lines added and removed."""
        if self.is_binary:
            return 0, 0
        _, added, removed = _compare(self.old, self.new).line_stats
        return added, removed


def quoted(path: bytes) -> bytes:
    if not _NEEDS_QUOTES.search(path):
        return path
    return b'"%s"' % _NEEDS_QUOTES.sub(lambda m: _NAMED_ESCAPES.get(m[0], b"\\%03o" % m[0][0]), path)


def _file_patch(path: bytes, old: Side | None, new: Side | None) -> Iterator[bytes]:
    a, b = quoted(b"a" + path), quoted(b"b" + path)
    yield b"diff --git %s %s\n" % (a, b)
    if old and new:
        if old.git_mode != new.git_mode:
            yield b"old mode %s\n" % old.git_mode
            yield b"new mode %s\n" % new.git_mode
        if old.content is not None and old.content == new.content:
            return
    elif old:
        yield b"deleted file mode %s\n" % old.git_mode
    elif new:
        yield b"new file mode %s\n" % new.git_mode
    a, b = a if old else b"/dev/null", b if new else b"/dev/null"
    if any(side.is_binary for side in (old, new) if side):
        yield b"Binary files %s and %s differ\n" % (a, b)
    elif any(side.size for side in (old, new) if side):
        for mark, name in ((b"---", a), (b"+++", b)):
            yield b"%s %s%s\n" % (mark, name, b"\t" * (b" " in name))
        patch = _compare(old, new).data
        yield from io.BytesIO(patch[patch.index(b"\n@@ ") + 1 :])


def _compare(old: Side | None, new: Side | None) -> "pygit2.Patch":
    """By git's own algorithm. difflib takes minutes on a large lock file."""
    import pygit2  # slow to import, and most commands never compare

    before, after = ((side.content or b"") if side else b"" for side in (old, new))
    return pygit2.Patch.create_from(before, after, flag=pygit2.enums.DiffOption.FORCE_TEXT)
