"""Finds lines in files that are given as pieces of chunks.

A chunk is fetched once and a piece of it searched once, whatever holds it. Only the lines at the edges of a piece are
put together and searched for each version.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from pgfs.errors import DamageError
from pgfs.history.file_versions import FileVersion
from pgfs.history.layouts import Piece, Stretch
from pgfs.history.scans import Findings, Scan, decoded
from pgfs.model.matches import Match
from pgfs.model.recent import Recent
from pgfs.store.slices import HOLE

MAX_SHOWN = 2000
"""Characters of a line."""

_CHUNKS_PER_QUERY = 200
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES, _LINE_BYTES = 500, 150
_ZEROS_FOR_A_HOLE = 64


class Searcher:
    def __init__(self, patterns: Sequence[re.Pattern[str]], fetch: Callable[[set[bytes]], dict[bytes, bytes]]) -> None:
        self._patterns = patterns
        self._fetch = fetch
        self._chunks: Recent[bytes, bytes] = Recent(_CACHE_BYTES)
        self._findings: Recent[Piece, Findings] = Recent(_CACHE_BYTES)

    def search(self, batches: Iterable[list[Stretch]], first_only: bool) -> Iterator[tuple[FileVersion, Match]]:
        scan = Scan(self._shown, first_only)
        for batch in batches:
            pieces, end = [piece for stretch in batch for piece in stretch.pieces], 0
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
        """A line with a match that starts in that range, or as much of it around the match as is shown."""
        for pattern in self._patterns:
            if (found := pattern.search(line, earliest)) and found.start() <= latest:
                if len(line) > MAX_SHOWN:
                    first = max(found.start() - MAX_SHOWN // 10, 0)
                    last = first + MAX_SHOWN
                    line = "…" * (first > 0) + line[first:last] + "…" * (last < len(line))
                return line.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
        return None


def without_repeats(found: Iterable[tuple[FileVersion, Match]], by_line: bool, by_branch: bool) -> Iterator[Match]:
    """Leaves out what a newer version at the same path has shown. A line that a file holds twice is shown twice."""
    shown: Recent[int, tuple[int, int, int]] = Recent(_CACHE_BYTES)
    serial, current = 0, None
    for file, match in found:
        serial, current = serial + (file is not current), file
        key = hash((by_branch and file.branch, file.saved_as or file.path, by_line and match.text))
        seen_in, count, most = shown.get(key) or (0, 0, 0)
        count = count + 1 if seen_in == serial else 1
        shown.put(key, (serial, count, max(count, most)), 2 * _LINE_BYTES)
        if count > most:
            yield match
