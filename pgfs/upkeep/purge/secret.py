"""Finds a secret in bytes, text and JSON, and overwrites it. The secret is never sent to the server."""

import base64
import contextlib
import html
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, count, pairwise, product
from urllib.parse import quote, quote_plus

from pgfs.errors import UsageError
from pgfs.model import paths

SHORTEST, LONGEST = 8, 64 << 10

Span = tuple[int, int]

_SHORTEST_LINE = 60
_FILLERS = b"*#_~+="
_JSON_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*')


class _Wrapped:
    """A text that may be broken into lines, as base64 usually is."""

    def __init__(self, text: bytes) -> None:
        self._text, half = text, min(len(text) // 2, _SHORTEST_LINE // 2)
        self._anchors = text[:half], text[half : 2 * half]  # a break can cut only one of the two
        self.widest = text + b"\r\n" * (len(text) // _SHORTEST_LINE + 1)
        self.pairs = {*pairwise(text), *product(text, b"\r\n"), *product(b"\n", text), *pairwise(b"\r\n")}

    def spans(self, data: bytes) -> Iterator[Span]:
        """Each begins and ends with a character of the text."""
        if self._anchors[0] not in data and self._anchors[1] not in data:
            return
        lines = [line.span() for line in re.finditer(rb"[^\r\n]+", data)]
        starts = [0, *accumulate(end - start for start, end in lines)]
        joined, found = data.translate(None, b"\r\n"), -1

        def place(index: int) -> int:
            number = bisect_right(starts, index) - 1
            return lines[number][0] + index - starts[number]

        while (found := joined.find(self._text, found + 1)) >= 0:
            yield place(found), place(found + len(self._text) - 1) + 1


class Secret:
    """A secret in all the encodings that purge looks for. Masking keeps the length of the data."""

    def __init__(self, given: bytes) -> None:
        if not SHORTEST <= len(given) <= LONGEST:
            raise UsageError(
                f"A secret must have from {SHORTEST} bytes to {LONGEST >> 10} KiB, so nothing was purged.",
                "give all of it" if len(given) < SHORTEST else "give one line of it, or purge its file by path",
            )
        self._forms, self._wrapped = _forms(given), [_Wrapped(form) for form in set(_in_base64(given))]
        widest = [*self._forms, *(each.widest for each in self._wrapped)]
        self.longest = max(map(len, widest))
        self.pairs = {pair for form in self._forms for pair in pairwise(form)}.union(*(w.pairs for w in self._wrapped))
        """Each pair of adjacent bytes in any encoding of the secret."""
        # With a filler that is a part of the secret, overwriting could spell it anew.
        self._filler = bytes([next((c for c in _FILLERS if not any(c in form for form in widest)), _FILLERS[0])])

    def is_in(self, data: bytes) -> bool:
        return any(form in data for form in self._forms) or any(
            True for each in self._wrapped for _ in each.spans(data)
        )

    def spans(self, data: bytes) -> Iterator[Span]:
        """Each occurrence of the secret, including overlapping ones."""
        for each in self._wrapped:
            yield from each.spans(data)
        for form in self._forms:
            start = -1
            while (start := data.find(form, start + 1)) >= 0:
                yield start, start + len(form)

    def masked(self, data: bytes, also: Iterable[Span] = ()) -> bytes:
        result = bytearray(data)
        for start, end in (*self.spans(data), *also):
            result[start:end] = self._filler * (end - start)
        return bytes(result)

    def masked_text(self, text: str) -> str:
        return self.masked(raw).decode(errors="replace") if self.is_in(raw := text.encode()) else text

    def masked_json(self, text: str) -> str:
        """Masks each value by itself, so that the result is valid JSON however the secret was escaped."""

        def mask(match: re.Match[str]) -> str:
            value = json.loads(match[0]) if match[0][0] == '"' else match[0]
            masked = self.masked_text(value)
            return match[0] if masked == value else json.dumps(masked, ensure_ascii=False)

        result = _JSON_VALUE.sub(mask, text)
        return "{}" if self.is_in(result.encode()) else result  # it spans several values

    def replacement_names(self, name: bytes) -> Iterator[bytes]:
        """The masked name, and then others like it for when that is taken."""
        masked, end = self.masked(name), max(end for _, end in self.spans(name))
        yield masked
        for number in count(2):
            digits = b"%d" % number
            yield masked[: end - len(digits)] + digits + masked[end:]


def _forms(raw: bytes) -> list[bytes]:
    """The secret as given, as history escapes it, and in the encodings in which programs commonly store one."""
    texts = {paths.as_text(raw), paths.storable(raw.decode(errors="surrogateescape"))}
    for _ in range(2):
        texts |= {json.dumps(text, ensure_ascii=is_ascii)[1:-1] for text in texts for is_ascii in (True, False)}
    texts |= {json.dumps(paths.as_text(raw))[1:-1].replace("/", r"\/")}
    texts |= {quote(raw, safe) for safe in ("", "/", "!*'()")} | {quote_plus(raw), raw.hex()}
    texts |= {html.escape(paths.as_text(raw), with_quotes) for with_quotes in (True, False)}
    return sorted({raw, *(text.encode() for text in texts), *_in_utf16(raw)})


def _in_base64(raw: bytes) -> Iterator[bytes]:
    """At each offset in a longer text, the characters that do not also depend on its neighbours."""
    for offset in range(3):
        first, end = (offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + raw)[first:end]


def _in_utf16(raw: bytes) -> Iterator[bytes]:
    """Without a zero at the outer end, an ASCII secret is the same in both byte orders."""
    with contextlib.suppress(UnicodeDecodeError):
        yield raw.decode().encode("utf-16-le").removesuffix(b"\0")
        yield raw.decode().encode("utf-16-be").removeprefix(b"\0")
