"""Detects renamed files by their content, with git's measure of similarity."""

import heapq
import re
import zlib
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache
from posixpath import basename

LEAST_PERCENT = 50
SNIFFED_BYTES = 8000
"""As in git, a file is binary if it has a NUL within this many bytes of its start."""

_SPAN = re.compile(rb"[^\n]{0,63}\n|[^\n]{1,64}")
_SAMPLED_SPANS = 48
_FILES_PER_CLUE = 16
_CANDIDATES = 8

Spans = dict[bytes, int]
"""Each line, cut every 64 bytes, with the bytes that all its copies take."""


def is_binary(content: bytes) -> bool:
    return content.find(0, 0, SNIFFED_BYTES) >= 0


def similarity(old: bytes, new: bytes) -> int:
    """The percentage of the larger content that both have in common. Only equal content gets 100."""
    return 100 if old == new else min(int(_percent(_spans(old), _spans(new), max(len(old), len(new)))), 99)


def pair_similar(gone: Mapping[bytes, bytes], added: Mapping[bytes, bytes]) -> dict[bytes, tuple[bytes, int]]:
    """Takes maps from path to content. Maps each renamed path to its new path, and their similarity in percent."""
    gone, added = ({path: content for path, content in side.items() if content} for side in (gone, added))
    pairs = {old: (new, 100) for old, new in pair_equal(gone, added).items()}
    for old, (new, _) in pairs.items():
        del gone[old], added[new]
    scores = sorted(_scores(gone, added), key=lambda s: (-s[0], basename(s[1]) != basename(s[2]), s[1:]))
    for percent, old, new in scores:
        if old not in pairs and new in added:
            del added[new]
            pairs[old] = (new, min(int(percent), 99))
    return dict(sorted(pairs.items()))


def pair_equal(gone: Mapping[bytes, Hashable], added: Mapping[bytes, Hashable]) -> dict[bytes, bytes]:
    """Pairs paths whose values are equal, one to one: first those that keep their base name."""
    pairs: dict[bytes, bytes] = {}
    labels: tuple[Callable[[bytes], bytes], ...] = (basename, lambda _: b"")
    for label in labels:
        free: defaultdict[Hashable, deque[bytes]] = defaultdict(deque)
        for new in sorted(added.keys() - pairs.values()):
            free[added[new], label(new)].append(new)
        for old in sorted(gone.keys() - pairs.keys()):
            if waiting := free.get((gone[old], label(old))):
                pairs[old] = waiting.popleft()
    return pairs


def _scores(gone: Mapping[bytes, bytes], added: Mapping[bytes, bytes]) -> Iterator[tuple[float, bytes, bytes]]:
    """Measures each gone file against a few added ones: those that share the most of its rarer clues."""
    if not gone or not added:
        return
    new_paths = sorted(added)
    spans_of = lru_cache(2 * _CANDIDATES)(lambda number: _spans(added[new_paths[number]]))
    holders: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, new in enumerate(new_paths):
        for clue in _clues(new, spans_of(number)):
            holders[clue].append(number)

    for rank, old in enumerate(sorted(gone)):
        spans, size = _spans(gone[old]), len(gone[old])
        expected = rank * len(added) // len(gone)
        votes: defaultdict[int, float] = defaultdict(float)
        for clue in _clues(old, spans):
            numbers = holders.get(clue, [])
            for number in _near(numbers, expected):
                votes[number] += 1 / len(numbers)
        possible = [n for n in votes if size <= 2 * len(added[new_paths[n]]) <= 4 * size]
        for number in heapq.nlargest(_CANDIDATES, possible, key=lambda n: (votes[n], -abs(n - expected))):
            new = new_paths[number]
            if (percent := _percent(spans, spans_of(number), max(size, len(added[new])))) >= LEAST_PERCENT:
                yield percent, old, new


def _near(numbers: list[int], expected: int) -> list[int]:
    """A window into the files that have a common clue. Without it, every gone file would pick the same few."""
    first = max(min(bisect_left(numbers, expected) - _FILES_PER_CLUE // 2, len(numbers) - _FILES_PER_CLUE), 0)
    return numbers[first : first + _FILES_PER_CLUE]


def _clues(path: bytes, spans: Spans) -> list[Hashable]:
    """The base name, and a sample of spans that similar files mostly agree on. Heavy spans are likelier in it."""
    sample = heapq.nsmallest(_SAMPLED_SPANS, spans, key=lambda span: zlib.crc32(span) / spans[span])
    return [basename(path), *map(zlib.crc32, sample)]


def _spans(content: bytes) -> Spans:
    counts = Counter(_SPAN.findall(content if is_binary(content) else content.replace(b"\r\n", b"\n")))
    return {span: count * len(span) for span, count in counts.items()}


def _percent(old: Spans, new: Spans, larger_size: int) -> float:
    return 100 * sum(min(old[span], new[span]) for span in old.keys() & new.keys()) / larger_size
