"""Searches versions of files for lines that match patterns.

Versions share most of their chunks. So each chunk is fetched once, and each piece of it is searched once, however many
versions hold it. Only the lines that cross from one piece to the next are searched for each version. A version
that a newer one only extends takes its matches from that one, so a log file is searched once.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from pgfs.errors import DamageError
from pgfs.history.search.chunk_layouts import FilePieces, Piece, Prefix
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
_CACHE_BYTES, _PREFIX_BYTES = 64 << 20, 32 << 20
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


class Searched:
    """What the search of one version found, kept for the older versions that are its prefixes."""

    def __init__(self, file: FileVersion) -> None:
        self.file = file
        """The version whose matches were given last."""
        self.given_before = sys.maxsize
        """The matches before this line have been given for that version's path."""
        self.pieces: list[Piece] = []
        self.starts = [0]
        """Each piece's offset in the file, and then the end of the last."""
        self.numbers = [1]
        """The line number at each of those."""
        self.lines: Lines = []
        self.first_zero = SNIFFED_BYTES
        self.weight = 2 * _ENTRY_BYTES

    def add(self, piece: Piece, findings: Findings) -> None:
        if findings.first_zero >= 0:
            self.first_zero = min(self.first_zero, self.starts[-1] + findings.first_zero)
        if self.weight < _PREFIX_BYTES:
            self.pieces.append(piece)
            self.starts.append(self.starts[-1] + piece.length)
            self.numbers.append(self.numbers[-1] + findings.newlines)
            self.weight += 2 * _LINE_BYTES

    def note(self, lines: Lines) -> None:
        if self.weight < _PREFIX_BYTES:
            self.lines += lines
            self.weight += sum(_LINE_BYTES + len(text) for _, text in lines)

    @property
    def is_binary(self) -> bool:
        return self.first_zero < SNIFFED_BYTES

    @cached_property
    def by_text(self) -> dict[str, Lines]:
        equal: dict[str, Lines] = {}
        for line in self.lines:
            equal.setdefault(line[1], []).append(line)
        return equal


class Searcher:
    """Searches files, with caches of chunks and of each piece's findings."""

    def __init__(
        self,
        patterns: Sequence[re.Pattern[str]],
        fetch: Callable[[set[bytes]], dict[bytes, bytes]],
        lay_out: Callable[[Prefix], Iterable[list[FilePieces | Prefix]]],
        first_only: bool,
        repeats: bool,
    ) -> None:
        """`lay_out` gives a prefix's own pieces.

        Without `repeats`, pass the result to without_repeats(). Some of the matches that it would drop are left out.
        """
        self._patterns = patterns
        self._fetch = fetch
        self._lay_out = lay_out
        self._first_only, self._repeats = first_only, repeats
        self._chunks: LruCache[bytes, bytes] = LruCache(_CACHE_BYTES)
        self._findings: LruCache[Piece, Findings] = LruCache(_CACHE_BYTES)
        self._searched: LruCache[int, Searched | None] = LruCache(_PREFIX_BYTES)

    def search(self, batches: Iterable[list[FilePieces | Prefix]]) -> Iterator[tuple[FileVersion, Match]]:
        scan = None
        for batch in batches:
            pieces = [piece for part in batch if isinstance(part, FilePieces) for piece in part.pieces]
            end = 0
            for part in batch:
                if isinstance(part, Prefix):
                    newer = self._searched.get(part.file.inode)
                    yield from self._in_prefix(part, newer) if newer else self.search(self._lay_out(part))
                    continue
                scan = scan or Scan(self._shown, self._first_only, part.file)
                end += len(part.pieces)
                for index in range(end - len(part.pieces), end):
                    if not scan.is_over:
                        scan.add(pieces[index], self._findings.get(pieces[index]) or self._examine(pieces, index))
                        yield from scan.matches()
                if part.is_last:
                    scan.end()
                    yield from scan.matches()
                    done, scan = scan.searched, None
                    is_whole = done.weight < _PREFIX_BYTES
                    self._searched.put(part.file.inode, done if is_whole else None, done.weight if is_whole else 1)

    def _in_prefix(self, prefix: Prefix, newer: Searched) -> Iterator[tuple[FileVersion, Match]]:
        """Only a last line that the prefix cuts short has to be searched."""
        file, size, last = prefix.file, prefix.size, newer.file
        newer.file = file
        is_binary = newer.first_zero < min(size, SNIFFED_BYTES)
        if size > newer.starts[-1]:  # the search stopped at its first match
            return _matches(file, newer.lines[:1], is_binary)
        number, cut_short = self._last_line(newer, size)
        lines = newer.lines
        if self._first_only or is_binary:
            lines = lines[:1]
        elif self._repeats or newer.is_binary or (last.saved_as or last.path) != (file.saved_as or file.path):
            newer.given_before = number
        else:
            # Equal lines are counted, so the last line is new only if no version that was given has more of them.
            lines = newer.by_text.get(cut_short[0][1], []) if cut_short else []
            if bisect_left(lines, (number, "")) < bisect_left(lines, (newer.given_before, "")):
                return iter(())
        lines = lines[: bisect_left(lines, (number, ""))] + cut_short
        return _matches(file, lines[:1] if self._first_only else lines, is_binary)

    def _last_line(self, newer: Searched, size: int) -> tuple[int, Lines]:
        """The number of the line after the last newline in the first `size` bytes, and its match if it has one."""
        first = last = bisect_left(newer.starts, size) - 1

        def data(index: int) -> bytes:
            before = (newer.pieces[earlier] for earlier in range(index, -1, -1))
            return self._data(newer.pieces[index], before, False)[: size - newer.starts[index]]

        while b"\n" not in (start := data(first)) and first:
            first -= 1
        number = newer.numbers[first] + start.count(b"\n")
        line = Line(self._shown)
        line.extend(start.rpartition(b"\n")[2])
        for index in range(first + 1, last + 1):
            line.extend(data(index))
        return number, [] if line.is_empty or (text := line.match()) is None else [(number, text)]

    def _data(self, piece: Piece, upcoming: Iterable[Piece], skips_examined: bool) -> bytes:
        digest, skip, length = piece
        if digest == HOLE:
            return bytes(min(length, _ZEROS_FOR_A_HOLE))
        whole = self._chunks.get(digest) or self._fetch_ahead(digest, upcoming, skips_examined)
        if skip + length > len(whole):
            raise DamageError(f"A slice reaches beyond chunk {digest.hex()}.", "pgfs check")
        return whole[skip : skip + length]

    def _examine(self, pieces: list[Piece], index: int) -> Findings:
        piece = digest, _, length = pieces[index]
        data = self._data(piece, (pieces[later] for later in range(index, len(pieces))), True)
        if digest == HOLE:
            return Findings(length, data, b"", 0, [], 0)
        head, _, rest = data.partition(b"\n")
        inner, newline, tail = rest.rpartition(b"\n")
        texts = decoded(inner).split("\n") if newline else []
        numbers = {n for pattern in self._patterns for n, found in enumerate(map(pattern.search, texts)) if found}
        lines = [(n + 1, self._shown(texts[n], 0, len(texts[n])) or "") for n in sorted(numbers)]
        findings = Findings(length, head, tail, data.count(b"\n"), lines, data.find(b"\0"))
        size = _ENTRY_BYTES + len(head) + len(tail) + sum(_LINE_BYTES + len(text) for _, text in lines)
        self._findings.put(piece, findings, size)
        return findings

    def _fetch_ahead(self, digest: bytes, upcoming: Iterable[Piece], skips_examined: bool) -> bytes:
        wanted = {digest}
        for piece in upcoming:
            if len(wanted) == _CHUNKS_PER_QUERY:
                break
            if not (
                piece.chunk == HOLE or (skips_examined and self._findings.get(piece)) or self._chunks.get(piece.chunk)
            ):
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

    def __init__(self, shown: Callable[[str, int, int], str | None], first_only: bool, file: FileVersion) -> None:
        self._shown = shown
        self._first_only = first_only
        self._found: Lines = []
        self._position = 0
        self._has_ended = False
        self.is_over = False
        """No more matches are wanted from this file."""
        self.searched = Searched(file)
        self._number = 1
        self._line = Line(shown)

    def add(self, piece: Piece, findings: Findings) -> None:
        self.searched.add(piece, findings)
        self._position += findings.length
        self._line.extend(findings.head)
        if findings.newlines:
            self._end_line()
            self._found += [(self._number + n, text) for n, text in findings.lines]
            self._number += findings.newlines
            self._line = Line(self._shown)
            self._line.extend(findings.tail)

    def end(self) -> None:
        if not (self._line.is_empty or self.is_over):
            self._end_line()
        self._has_ended = True

    def matches(self) -> Iterable[tuple[FileVersion, Match]]:
        """The matches since the last call. They are held back until it is known whether the file is binary."""
        if not (self._found and (self._has_ended or self._position >= SNIFFED_BYTES)):
            return ()
        found, self._found = self._found, []
        self.searched.note(found)
        is_binary = self.searched.is_binary
        self.is_over = is_binary or self._first_only
        return _matches(self.searched.file, found[:1] if self._first_only else found, is_binary)

    def _end_line(self) -> None:
        if (text := self._line.match()) is not None:
            self._found.append((self._number, text))


class Line:
    """Searches one line as its parts arrive."""

    def __init__(self, shown: Callable[[str, int, int], str | None]) -> None:
        self._shown = shown
        self._data = bytearray()
        self._start = 0
        self._text: str | None = None

    @property
    def is_empty(self) -> bool:
        return not self._data

    def extend(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > WINDOW_BYTES:
            # A match at a window's edge may be false, as for `$`. So the neighbouring window searches the edge.
            self.match(margin=OVERLAP_BYTES // 2)
            del self._data[:-OVERLAP_BYTES]
            self._start = OVERLAP_BYTES // 16

    def match(self, margin: int = 0) -> str | None:
        """The text to show, or None if the line does not match."""
        if self._text is None:
            line = decoded(self._data)
            self._text = self._shown(line, self._start, len(line) - (margin and len(decoded(self._data[-margin:]))))
        return self._text


def _matches(file: FileVersion, lines: Lines, is_binary: bool) -> Iterator[tuple[FileVersion, Match]]:
    for number, text in lines[:1] if is_binary else lines:
        line, shown = (None, None) if is_binary else (number, text)
        yield file, Match(str(file.version), file.at, file.branch, file.path, line, shown, is_binary)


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
