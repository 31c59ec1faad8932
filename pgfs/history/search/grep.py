"""Searches versions of files for lines that match patterns.

Versions share most of their chunks. So each chunk is fetched once, and each piece of it is searched once, however many
versions hold it. Only the lines that cross from one piece to the next are searched for each version.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pgfs.errors import DamageError
from pgfs.history.search.chunk_layouts import FilePieces, Piece
from pgfs.history.search.file_versions import FileVersion
from pgfs.model.git.similarity import SNIFFED_BYTES
from pgfs.model.history import Match
from pgfs.store.content.slices import HOLE
from pgfs.util.lru_cache import LruCache

WINDOW_BYTES, OVERLAP_BYTES = 1 << 20, 64 << 10
"""A line that is longer than a window is searched in overlapping windows."""
MAX_SHOWN = 2000
"""How many characters of a line are shown."""
_CHUNKS_PER_QUERY = 200
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES, _LINE_BYTES = 500, 150
_ZEROS_FOR_A_HOLE = 64
Lines = list[tuple[int, str]]
"""The number and text of each matching line."""


class Findings(NamedTuple):
    """The result of searching one piece. It does not depend on the neighbouring pieces, so it can be cached."""

    length: int
    head: bytes
    """Up to the first newline."""
    tail: bytes
    """After the last newline."""
    newlines: int
    lines: Lines
    """The matches between the head and the tail. The head's line number is 0."""
    first_zero: int
    """The offset of the first zero byte, or -1. It tells whether the file is binary."""


class Searcher:
    """Searches files, with caches of chunks and of each piece's findings."""

    def __init__(self, patterns: Sequence[re.Pattern[str]], fetch: Callable[[set[bytes]], dict[bytes, bytes]]) -> None:
        self._patterns = patterns
        self._fetch = fetch
        self._chunks: LruCache[bytes, bytes] = LruCache(_CACHE_BYTES)
        self._findings: LruCache[Piece, Findings] = LruCache(_CACHE_BYTES)

    def search(self, batches: Iterable[list[FilePieces]], first_only: bool) -> Iterator[tuple[FileVersion, Match]]:
        scan = Scan(self._shown, first_only)
        for batch in batches:
            pieces, end = [piece for part in batch for piece in part.pieces], 0
            for file, own, is_last in batch:
                end += len(own)
                for index in range(end - len(own), end):
                    if not scan.is_over:
                        scan.add(self._findings.get(pieces[index]) or self._examine(pieces, index))
                        yield from scan.matches(file)
                if is_last:
                    scan.end()
                    yield from scan.matches(file)
                    scan = Scan(self._shown, first_only)

    def _examine(self, pieces: list[Piece], index: int) -> Findings:
        piece = digest, skip, length = pieces[index]
        if digest == HOLE:
            return Findings(length, bytes(min(length, _ZEROS_FOR_A_HOLE)), b"", 0, [], 0)
        whole = self._chunks.get(digest) or self._fetch_ahead(digest, pieces[index:])
        if skip + length > len(whole):
            raise DamageError(f"A slice reaches beyond chunk {digest.hex()}.", "pgfs check")
        data = whole[skip : skip + length]
        head, _, rest = data.partition(b"\n")
        inner, newline, tail = rest.rpartition(b"\n")
        texts = decoded(inner).split("\n") if newline else []
        numbers = {n for pattern in self._patterns for n, found in enumerate(map(pattern.search, texts)) if found}
        lines = [(n + 1, self._shown(texts[n], 0, len(texts[n])) or "") for n in sorted(numbers)]
        findings = Findings(length, head, tail, data.count(b"\n"), lines, data.find(b"\0"))
        size = _ENTRY_BYTES + len(head) + len(tail) + sum(_LINE_BYTES + len(text) for _, text in lines)
        self._findings.put(piece, findings, size)
        return findings

    def _fetch_ahead(self, digest: bytes, upcoming: Iterable[Piece]) -> bytes:
        wanted = {digest}
        for piece in upcoming:
            if len(wanted) == _CHUNKS_PER_QUERY:
                break
            if not (piece.chunk == HOLE or self._findings.get(piece) or self._chunks.get(piece.chunk)):
                wanted.add(piece.chunk)
        fetched = self._fetch(wanted)
        for known, data in fetched.items():
            self._chunks.put(known, data, _ENTRY_BYTES + len(data))
        return fetched[digest]

    def _shown(self, line: str, earliest: int, latest: int) -> str | None:
        """The text to show if a match starts in that range of the line, or else None. A long line is cut around the
        match.
        """
        for pattern in self._patterns:
            if (found := pattern.search(line, earliest)) and found.start() <= latest:
                if len(line) > MAX_SHOWN:
                    first = max(found.start() - MAX_SHOWN // 10, 0)
                    last = first + MAX_SHOWN
                    line = "…" * (first > 0) + line[first:last] + "…" * (last < len(line))
                return line.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
        return None


class Scan:
    """Joins the findings of one file's pieces into its matching lines."""

    def __init__(self, shown: Callable[[str, int, int], str | None], first_only: bool) -> None:
        self._shown = shown
        self._first_only = first_only
        self._found: Lines = []
        self._position = 0
        self._is_binary = False
        self._has_ended = False
        self.is_over = False
        """No more matches are wanted from this file."""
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
        """The matches since the last call. They are held back until it is known whether the file is binary."""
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
            # A match at a window's edge may be false, as for `$`. So the neighbouring window searches the edge.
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


def without_repeats(found: Iterable[tuple[FileVersion, Match]], by_line: bool, by_branch: bool) -> Iterator[Match]:
    """Leaves out matches that a newer version at the same path has shown. A line that occurs twice is shown twice."""
    shown: LruCache[int, tuple[int, int, int]] = LruCache(_CACHE_BYTES)
    serial, current = 0, None
    for file, match in found:
        serial, current = serial + (file is not current), file
        key = hash((by_branch and file.branch, file.saved_as or file.path, by_line and match.text))
        seen_in, count, most = shown.get(key) or (0, 0, 0)
        count = count + 1 if seen_in == serial else 1
        shown.put(key, (serial, count, max(count, most)), 2 * _LINE_BYTES)
        if count > most:
            yield match


def decoded(data: bytes | bytearray) -> str:
    return data.decode("utf-8", "surrogateescape")
