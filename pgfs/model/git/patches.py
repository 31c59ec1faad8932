"""One path's difference, in git's patch format. Binary patches are made from a stream, so a file may be any size."""

import base64
import hashlib
import io
import re
import stat
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec

from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.git import similarity

if TYPE_CHECKING:
    from pgfs.model.git.libgit2 import pygit2

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f-\xff]')
_NAMED_ESCAPES = {b"\t": rb"\t", b"\n": rb"\n", b'"': rb"\"", b"\\": rb"\\"}
# git also refuses what Windows would take for these names.
_GIT_DIRECTORY = re.compile(rb"[/\\](\.git|git~1)[. ]*(\Z|[/\\:])", re.IGNORECASE)
_GIT_MODULES = re.compile(rb"[/\\](\.gitmodules|gitmod~[1-4])[. ]*(\Z|[/:])", re.IGNORECASE)
_NO_BLOB = b"0" * 40
_SHORT_ID = 7
_LINE_BYTES, _LINE_CHARACTERS = 52, 65
_LENGTH_MARKS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


class Side(msgspec.Struct, frozen=True):
    mode: int
    size: int
    content: bytes | None
    """None if it is too large to compare by line, thinned, or not needed."""
    stream: Callable[[], Iterable[bytes]] = tuple
    """Reads it in pieces, where `content` is None."""

    @property
    def is_binary(self) -> bool:
        return self.content is None or similarity.is_binary(self.content)

    @property
    def git_mode(self) -> int:
        """Of all permissions, git knows only whether the owner may execute."""
        if stat.S_ISLNK(self.mode):
            return stat.S_IFLNK
        return stat.S_IFREG | (0o755 if self.mode & stat.S_IXUSR else 0o644)

    def pieces(self) -> Iterable[bytes]:
        return self.stream() if self.content is None else [self.content]


_NOTHING = Side(0, 0, b"")


class Patch(msgspec.Struct, frozen=True):
    difference: Difference
    old: Side | None
    new: Side | None
    keeps_content: bool = False
    """Only the name or the mode changed."""
    is_withheld: bool = False
    """The policy keeps the caller from reading the file, so neither side has content."""

    @property
    def is_binary(self) -> bool:
        return not self.keeps_content and ((self.old or _NOTHING).is_binary or (self.new or _NOTHING).is_binary)

    def is_complete(self, exact_modes: bool = False) -> bool:
        """Whether `lines` holds the whole change."""
        (_, old), (_, new) = self._ends()
        if (old, new) != (self.old, self.new):
            return False
        return exact_modes or not (old and new and old.mode != new.mode and old.git_mode == new.git_mode)

    def lines(self, binary: bool = True, exact_modes: bool = False) -> Iterator[bytes]:
        """What `git apply` takes. It leaves out .git, directories, devices, FIFOs and sockets.

        For people to read, turn off `binary`, which then only says that files differ, and turn on `exact_modes`.
        """
        (old_path, old), (new_path, new) = self._ends()
        if self.is_withheld and not self.keeps_content:
            yield b"# %s is unreadable to agents, so its content is left out.\n" % quoted(new_path[1:])
            binary = False
        changes_type = old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode)
        # git would refuse the files of a directory that takes the place of a renamed symlink.
        moves_symlink = old and old_path != new_path and stat.S_ISLNK(old.mode)
        if old and new and not (changes_type or moves_symlink):
            yield from self._section(old_path, old, new_path, new, binary, exact_modes)
            return
        if old:
            yield from self._section(old_path, old, old_path, None, binary, exact_modes)
        if new:
            yield from self._section(new_path, None, new_path, new, binary, exact_modes)

    def counts(self) -> tuple[int, int]:
        """Lines added and removed."""
        if self.is_binary or self.keeps_content:
            return 0, 0
        old, new = self.old or _NOTHING, self.new or _NOTHING
        added, removed = _lines_between_equal_ends(old.content or b"", new.content or b"")
        if added and removed and added + removed > 2:  # some of these lines may be in both
            _, added, removed = _compare(old, new, context_lines=0).line_stats
        return added, removed

    def hunks(self) -> Iterator[list[tuple[int | None, int | None]]]:
        """For each line, its number in the old text and in the new. An added or a removed one lacks one of them."""
        if self.is_binary or self.keeps_content:
            return
        for hunk in _compare(self.old or _NOTHING, self.new or _NOTHING).hunks:
            numbers = ((line.old_lineno, line.new_lineno) for line in hunk.lines if line.origin in " +-")
            yield [(old if old > 0 else None, new if new > 0 else None) for old, new in numbers]

    def _ends(self) -> list[tuple[bytes, Side | None]]:
        """The old path and the new, each with as much as git can take of what is there."""
        ends = ((self.difference.old_path or self.difference.path, self.old), (self.difference.path, self.new))
        raw = [(paths.as_bytes(path), side) for path, side in ends]
        return [(path, side if side and fits_git(path, side.mode) else None) for path, side in raw]

    def _section(
        self, old_path: bytes, old: Side | None, new_path: bytes, new: Side | None, binary: bool, exact_modes: bool
    ) -> Iterator[bytes]:
        old_mode, new_mode = (_mode(side, exact_modes) for side in (old, new))
        keeps_content = self.keeps_content and old and new
        if keeps_content and (old_path, old_mode) == (new_path, new_mode):
            return
        a, b = quoted(b"a" + old_path), quoted(b"b" + new_path)
        yield b"diff --git %s %s\n" % (a, b)
        if not old:
            yield b"new file mode %06o\n" % new_mode
        elif not new:
            yield b"deleted file mode %06o\n" % old_mode
        elif old_mode != new_mode:
            yield b"old mode %06o\n" % old_mode
            yield b"new mode %06o\n" % new_mode
        if old_path != new_path:
            if self.difference.similarity is not None:
                yield b"similarity index %d%%\n" % self.difference.similarity
            yield b"rename from %s\n" % quoted(old_path[1:])
            yield b"rename to %s\n" % quoted(new_path[1:])
        if not keeps_content:
            ending = b" %06o\n" % new_mode if old_mode == new_mode else b"\n"
            if self.is_binary and not (binary or exact_modes) and (old_path, old_mode) == (new_path, new_mode):
                # Without a second header line, `git apply` would skip the file and report success.
                yield b"index %s..%s%s" % (_NO_BLOB[:_SHORT_ID], _NO_BLOB[:_SHORT_ID], ending)
            yield from _contents(a if old else b"/dev/null", old, b if new else b"/dev/null", new, ending, binary)


def fits_git(path: bytes, mode: int) -> bool:
    """Whether `git apply` would write such a thing at this path."""
    if stat.S_ISLNK(mode):
        return not (_GIT_DIRECTORY.search(path) or _GIT_MODULES.search(path))
    return stat.S_ISREG(mode) and not _GIT_DIRECTORY.search(path)


def quoted(path: bytes) -> bytes:
    if not _NEEDS_QUOTES.search(path):
        return path
    return b'"%s"' % _NEEDS_QUOTES.sub(lambda m: _NAMED_ESCAPES.get(m[0], b"\\%03o" % m[0][0]), path)


def _mode(side: Side | None, exact: bool) -> int:
    return 0 if side is None else side.mode if exact and stat.S_ISREG(side.mode) else side.git_mode


def _contents(a: bytes, old: Side | None, b: bytes, new: Side | None, ending: bytes, binary: bool) -> Iterator[bytes]:
    before, after = old or _NOTHING, new or _NOTHING
    is_binary = before.is_binary or after.is_binary
    if is_binary and not binary:
        yield b"Binary files %s and %s differ\n" % (a, b)
        return
    ids = [blob_id(side.size, side.pieces()) if side else _NO_BLOB for side in (old, new)]
    yield b"index " + b"..".join(ids if is_binary else [blob[:_SHORT_ID] for blob in ids]) + ending
    if is_binary:
        yield b"GIT binary patch\n"
        for side in (after, before):
            yield from literal(side.size, side.pieces())
    elif before.size or after.size:
        for mark, name in ((b"---", a), (b"+++", b)):
            yield b"%s %s%s\n" % (mark, name, b"\t" * (b" " in name))
        patch = _compare(before, after).data
        yield from io.BytesIO(patch[patch.index(b"\n@@ ") + 1 :])


def _lines_between_equal_ends(old: bytes, new: bytes) -> tuple[int, int]:
    """How many lines of the new text, and of the old, lie between the lines that both begin with and end with."""
    shorter, view = min(len(old), len(new)), memoryview(old)
    start = bisect_left(range(1, shorter + 1), True, key=lambda size: not new.startswith(view[:size]))
    start = old.rfind(b"\n", 0, start) + 1
    tail = bisect_left(range(1, shorter - start + 1), True, key=lambda size: not new.endswith(view[-size:]))
    if any(len(text) - tail > start and text[-tail - 1 : len(text) - tail] != b"\n" for text in (old, new)):
        tail = len(old) - (old.find(b"\n", len(old) - tail) + 1 or len(old))
    added, removed = new[start : len(new) - tail], old[start : len(old) - tail]
    return added.count(b"\n", 0, -1) + bool(added), removed.count(b"\n", 0, -1) + bool(removed)


def _compare(old: Side, new: Side, context_lines: int = 3) -> "pygit2.Patch":
    """By git's own algorithm. difflib takes minutes on a large lock file."""
    from pgfs.model.git.libgit2 import pygit2  # slow to import, and most commands never compare

    as_text = pygit2.enums.DiffOption.FORCE_TEXT
    return pygit2.Patch.create_from(old.content or b"", new.content or b"", flag=as_text, context_lines=context_lines)


def blob_id(size: int, pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest().encode()


def literal(size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The lines of a hunk that holds a whole file."""
    yield b"literal %d\n" % size
    compressor, waiting = zlib.compressobj(zlib.Z_BEST_SPEED), b""
    for piece in pieces:
        waiting += compressor.compress(piece)
        whole = len(waiting) - len(waiting) % _LINE_BYTES
        yield from _lines(waiting[:whole])
        waiting = waiting[whole:]
    yield from _lines(waiting + compressor.flush())
    yield b"\n"


def _lines(data: bytes) -> Iterator[bytes]:
    encoded = base64.b85encode(data, pad=True)
    for number, first in enumerate(range(0, len(encoded), _LINE_CHARACTERS)):
        length = min(len(data) - number * _LINE_BYTES, _LINE_BYTES)
        yield b"%c%s\n" % (_LENGTH_MARKS[length], encoded[first : first + _LINE_CHARACTERS])
