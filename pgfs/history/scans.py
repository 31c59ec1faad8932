"""Joins what was found in the pieces of one file into its matching lines."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pgfs.history.file_versions import FileVersion
from pgfs.model.matches import Match
from pgfs.model.similarity import SNIFFED_BYTES

WINDOW_BYTES, OVERLAP_BYTES = 1 << 20, 64 << 10
"""A longer line is searched in windows that overlap."""

Lines = list[tuple[int, str]]
"""The number and text of each matching line."""


class Findings(NamedTuple):
    """All that a search needs of a piece, whatever comes before and after it."""

    length: int
    head: bytes
    """Up to the first newline."""
    tail: bytes
    """After the last."""
    newlines: int
    lines: Lines
    """Among those between the head and the tail. The head's number is 0."""
    first_zero: int


class Scan:
    """The way through one version of a file."""

    def __init__(self, shown: Callable[[str, int, int], str | None], first_only: bool) -> None:
        self._shown = shown
        self._first_only = first_only
        self._found: Lines = []
        self._position = 0
        self._is_binary = False
        self._has_ended = False
        self.is_over = False
        """Whether all that is wanted of it has been given."""
        self._number = 1
        self._begin_line()

    def add(self, piece: Findings) -> None:
        self._is_binary |= 0 <= piece.first_zero < SNIFFED_BYTES - self._position
        self._position += piece.length
        self._extend(piece.head)
        if piece.newlines:
            self._end_line()
            self._found += [(self._number + n, text) for n, text in piece.lines]
            self._number += piece.newlines
            self._begin_line()
            self._extend(piece.tail)

    def end(self) -> None:
        if self._line and not self.is_over:
            self._end_line()
        self._has_ended = True

    def matches(self, file: FileVersion) -> Iterator[tuple[FileVersion, Match]]:
        """Those since the last call. They wait until it is known whether the file is binary."""
        if self._found and (self._has_ended or self._position >= SNIFFED_BYTES):
            found, self._found = self._found, []
            self.is_over = self._is_binary or self._first_only
            for number, text in found[:1] if self.is_over else found:
                line, shown = (None, None) if self._is_binary else (number, text)
                yield file, Match(str(file.version), file.at, file.branch, file.path, line, shown, self._is_binary)

    def _begin_line(self) -> None:
        self._line = bytearray()
        self._start = 0
        self._text: str | None = None

    def _extend(self, data: bytes) -> None:
        self._line += data
        if len(self._line) > WINDOW_BYTES:
            # A match at a window's edge may be none in the whole line, so each leaves its edges to its neighbours.
            self._search(margin=OVERLAP_BYTES // 2)
            del self._line[:-OVERLAP_BYTES]
            self._start = OVERLAP_BYTES // 16

    def _end_line(self) -> None:
        self._search()
        if self._text is not None:
            self._found.append((self._number, self._text))

    def _search(self, margin: int = 0) -> None:
        if self._text is None:
            line = decoded(self._line)
            self._text = self._shown(line, self._start, len(line) - (margin and len(decoded(self._line[-margin:]))))


def decoded(data: bytes | bytearray) -> str:
    return data.decode("utf-8", "surrogateescape")
