"""One path's difference, in git's patch format."""

import difflib
import io
import re
import stat
from collections.abc import Iterator

import msgspec

from pgfs.model import paths
from pgfs.model.reports import Difference

_CONTEXT = 3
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
        marks = [line[:1] for line in _hunks(_lines(self.old), _lines(self.new))]
        return marks.count(b"+"), marks.count(b"-")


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
        yield from _hunks(_lines(old), _lines(new))


def _lines(side: Side | None) -> list[bytes]:
    return io.BytesIO(side.content).readlines() if side and side.content else []


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        yield b"@@ -%s +%s @@\n" % (_span(group[0][1], group[-1][2]), _span(group[0][3], group[-1][4]))
        for tag, old_start, old_end, new_start, new_end in group:
            marked = [(b" " if tag == "equal" else b"-") + line for line in old[old_start:old_end]]
            marked += [b"+" + line for line in new[new_start:new_end] if tag != "equal"]
            for line in marked:
                yield from ([line] if line.endswith(b"\n") else [line + b"\n", b"\\ No newline at end of file\n"])


def _span(start: int, end: int) -> bytes:
    count = end - start
    return b"%d" % end if count == 1 else b"%d,%d" % (start + (count > 0), count)
