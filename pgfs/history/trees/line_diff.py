"""Compares texts line by line, and merges changes that are adjacent but do not overlap."""

import io
from collections.abc import Iterator
from typing import NamedTuple


class _Hunk(NamedTuple):
    start: int
    end: int
    lines: list[bytes]
    """They replace the base's lines from `start` to `end`."""


def matches(old: bytes, new: bytes, new_lines: int) -> Iterator[tuple[int, int, int]]:
    """Yields each run of equal lines as (first line in old, first line in new, count), by git's algorithm.

    The last run always ends at the end of `new`, and may be empty.
    """
    if not old or not new:
        yield 0, new_lines, 0
        return
    from pgfs.model.git.libgit2 import pygit2  # slow to import, and a file that only grew needs none of it

    options = pygit2.enums.DiffOption.FORCE_TEXT | pygit2.enums.DiffOption.INDENT_HEURISTIC
    old_line = new_line = 0
    for hunk in pygit2.Patch.create_from(old, new, flag=options, context_lines=0).hunks:
        # A side without lines is numbered by the line before it.
        old_start, new_start = hunk.old_start - bool(hunk.old_lines), hunk.new_start - bool(hunk.new_lines)
        yield old_line, new_line, new_start - new_line
        old_line, new_line = old_start + hunk.old_lines, new_start + hunk.new_lines
    yield old_line, new_line, new_lines - new_line


def merge_adjacent(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """None if both sides changed the same line, inserted at the same place, or one inserted within the
    other's change.
    """
    old, merged, last = _lines(base), list[bytes](), None
    for hunk in sorted([*_hunks(base, ours), *_hunks(base, theirs)]):
        if hunk == last:
            continue
        if last and (hunk.start < last.end or hunk.end == last.start):
            return None
        merged += old[last.end if last else 0 : hunk.start] + hunk.lines
        last = hunk
    merged += old[last.end if last else 0 :]
    return b"".join(merged) if all(line.endswith(b"\n") for line in merged[:-1]) else None


def _hunks(old: bytes, new: bytes) -> Iterator[_Hunk]:
    lines, old_end, new_end = _lines(new), 0, 0
    if not old or not new:
        yield from [_Hunk(0, len(_lines(old)), lines)] * (old != new)
        return
    for old_first, first, count in matches(old, new, len(lines)):
        if (old_first, first) != (old_end, new_end):
            yield _Hunk(old_end, old_first, lines[new_end:first])
        old_end, new_end = old_first + count, first + count


def _lines(text: bytes) -> list[bytes]:
    return io.BytesIO(text).readlines()
