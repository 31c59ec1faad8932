"""Turns the lines of a text file into highlighted HTML."""

from itertools import pairwise

from markupsafe import Markup, escape

from pgfs.console.highlighting import Highlighter, Spans
from pgfs.util import text

LONGEST_LINE = 2000


class SourceListing:
    """The highlighter only says where to split a line. The characters shown always come from the file's content."""

    def __init__(self, path: str, content: bytes, highlighter: Highlighter, last_shown: int | None = None) -> None:
        """Highlighting is slow, so it stops at the line `last_shown`."""
        decoded = content.decode(errors="surrogateescape")
        self.lines = decoded.removesuffix("\n").split("\n") if decoded else []
        self.lacks_newline = not decoded.endswith("\n") and bool(decoded)
        self._spans = highlighter.spans(path, decoded, len(self.lines) if last_shown is None else last_shown)

    def markup(self, number: int, marked: tuple[int, int] = (0, 0)) -> Markup:
        """Lines count from 1. A long line is cut to the part where the marked span begins."""
        line = self.lines[number - 1]
        spans = self._spans[number - 1] if number <= len(self._spans) else []
        first = max(0, marked[0] - 100) if marked[0] > LONGEST_LINE - 100 else 0
        last = min(len(line), first + LONGEST_LINE)
        parts = [_omission(first)]
        for start, end, style in _pieces(spans, first, last, marked):
            shown = _visible(line[start:end])
            shown = f'<span class="{style}">{shown}</span>' if style else shown
            parts.append(f"<mark>{shown}</mark>" if marked[0] <= start < marked[1] else shown)
        return Markup("".join([*parts, _omission(len(line) - last)]))


def _pieces(spans: Spans, first: int, last: int, marked: tuple[int, int]) -> list[tuple[int, int, str]]:
    pieces, start = [], 0
    for length, style in [*spans, (last, "")]:
        low, high = max(start, first), min(start + length, last)
        edges = [low, *(edge for edge in sorted(set(marked)) if low < edge < high), high]
        pieces += [(left, right, style) for left, right in pairwise(edges) if left < right]
        if (start := start + length) >= last:
            break
    return pieces


def _visible(part: str) -> str:
    return text.UNPRINTABLE.sub(
        lambda match: match[0] if match[0] == "\t" else f'<span class="escape">{text.safe(match[0])}</span>',
        str(escape(part)),
    )


def _omission(count: int) -> str:
    return f'<span class="escape">… {text.count(count, "character")} …</span>' if count else ""
