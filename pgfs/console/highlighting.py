"""Syntax highlighting. A lexer can run forever on hostile text, so it runs in a process that can be killed."""

import hashlib
import posixpath
import threading
import time

import anyio
from anyio import from_thread, to_process

from pgfs.util.lru_cache import LruCache

Spans = list[tuple[int, str]]
"""The length and the class of each part of a line."""

_LARGEST = 256 << 10
_SECONDS_A_PAGE, _SECONDS_OF_A_SLOW_TEXT = 3, 2
_CLASSES = {
    "Comment.Preproc": "k", "Comment": "c", "Keyword": "k", "Operator.Word": "k", "Literal.String": "s", "Literal": "n",
    "Name.Function": "f", "Name.Class": "f", "Name.Decorator": "f", "Name.Tag": "k", "Name.Attribute": "f",
    "Name.Builtin": "n", "Generic.Heading": "k", "Generic.Subheading": "k",
}  # fmt: skip

_known = LruCache[tuple[str, bytes, int], list[Spans]](32 << 20)
_lock = threading.Lock()


class Highlighter:
    """Highlights the files of one page, from its view's thread. Text stays plain once the page's time is used up."""

    def __init__(self) -> None:
        self._seconds_left = float(_SECONDS_A_PAGE)

    def spans(self, path: str, text: str, count: int) -> list[Spans]:
        """The spans of the first `count` lines, or an empty list if the text is not highlighted."""
        if not (count and 0 < len(text) <= _LARGEST):
            return []
        name = posixpath.basename(path)
        key = (name, hashlib.sha256(text.encode(errors="surrogateescape")).digest(), count)
        with _lock:
            found = _known.get(key)
        if found is None and self._seconds_left > 0:
            began, allowed = time.monotonic(), self._seconds_left
            found = from_thread.run(_lex_within, allowed, name, text, count)
            self._seconds_left -= time.monotonic() - began
            if found is not None or allowed >= _SECONDS_OF_A_SLOW_TEXT:
                with _lock:
                    _known.put(key, found or [], 200 + 20 * len(text) * bool(found))
        return found or []


async def _lex_within(seconds: float, name: str, text: str, count: int) -> list[Spans] | None:
    with anyio.move_on_after(seconds):
        try:
            return await to_process.run_sync(lex, name, text, count, cancellable=True)
        except Exception:  # a lexer's bug, or a worker that was killed, costs only the colours
            return []
    return None


def lex(name: str, text: str, count: int) -> list[Spans]:
    from pygments.lexers import find_lexer_class_for_filename

    if not (lexer := find_lexer_class_for_filename(name)):
        return []
    lines: list[Spans] = [[]]
    for _, token, value in lexer().get_tokens_unprocessed(text if text.endswith("\n") else text + "\n"):
        kind = str(token).removeprefix("Token.")
        style = next((style for prefix, style in _CLASSES.items() if kind.startswith(prefix)), "")
        for number, part in enumerate(value.split("\n")):
            if number:
                lines.append([])
            if lines[-1] and lines[-1][-1][1] == style:
                lines[-1][-1] = (lines[-1][-1][0] + len(part), style)
            elif part:
                lines[-1].append((len(part), style))
        if len(lines) > count:
            break
    return lines[:count]
