"""Formats results for a model: it keeps them small, says how to get the rest, and writes paths so that the model can
pass them back as arguments.
"""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from itertools import islice

from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.overview import LISTED_FOLDS, Overview

RESULT_BYTES = 20_000
BODY_BYTES = 17_000
"""Leaves room in a result for a heading, and for the note on how to get more."""
LINE_BYTES = 1_000

_NOTE_BYTES = 50


def clipped(text: str, most: int = LINE_BYTES) -> str:
    raw = text.encode(errors="backslashreplace")
    if len(raw) <= most:
        return raw.decode()
    kept = raw[: most - _NOTE_BYTES].decode(errors="ignore")
    return f"{kept}[... {len(raw) - len(kept.encode()):,} bytes left out]"


class ResultPage:
    def __init__(self, room: int = BODY_BYTES) -> None:
        self.lines: list[str] = []
        self._room = room

    def add(self, line: str) -> bool:
        """Returns whether it fitted."""
        line = clipped(line)
        self._room -= len(line.encode()) + 1
        if self._room >= 0:
            self.lines.append(line)
        return self._room >= 0


def continuation(left_out: str, **changed: object) -> str:
    return f"[Left out: {left_out}. For more, repeat the call with {json.dumps(changed)}]"


def paged(lines: Iterable[str], offset: int, limit: int, total: int | None = None, **pinned: object) -> str:
    """`pinned` are the arguments that keep later pages from shifting while the tree changes."""
    page = ResultPage()
    for line in islice(lines, offset, None):
        if len(page.lines) == limit or not page.add(line):
            reached = offset + len(page.lines)
            left_out = "older entries" if total is None else f"{total - reached:,} of {total:,} entries"
            return "\n".join([*page.lines, continuation(left_out, **pinned, offset=reached)])
    return "\n".join(page.lines) or ("No more entries." if offset else "No entries.")


def section(title: str, lines: Iterable[str], total: int, room: int, rest: str) -> list[str]:
    """A titled list, cut to `room` bytes, for a call that cannot be repeated. `rest` says where to see all of it."""
    page = ResultPage(room)
    if all(map(page.add, lines)):
        return [title, *page.lines] if page.lines else []
    return [title, *page.lines, clipped(f"[Left out: {total - len(page.lines):,} of {total:,}. {rest}]", 400)]


def given(path: str) -> str:
    r"""\xNN stands for a byte that is not UTF-8, which JSON cannot hold."""
    return os.fsdecode(paths.as_bytes(path))


def shown(path: str, here: str, kind: str = "file") -> str:
    relative = posixpath.relpath(path, here) + "/" * (kind == "directory")
    return relative if relative.isprintable() else json.dumps(relative, ensure_ascii=False)


def change(difference: Difference, here: str) -> str:
    names = [shown(path, here, difference.kind) for path in (difference.old_path, difference.path) if path]
    return f"{difference.change} {' -> '.join(names)}"


def folded_lines(found: Overview, opener: str) -> Iterator[str]:
    return (f"# {row(line)}" for line in found.folded_lines(LISTED_FOLDS, opener))


def row(*cells: object) -> str:
    return "  ".join(str(cell).replace("\r", r"\r").replace("\n", r"\n") for cell in cells if cell)
