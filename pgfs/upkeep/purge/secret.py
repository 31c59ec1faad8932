"""Finds a secret in bytes, text and JSON, and overwrites it. It is only ever looked for here, never by the server."""

import base64
import contextlib
import html
import json
import re
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from urllib.parse import quote, quote_plus

from pgfs.errors import UsageError
from pgfs.model import paths

SHORTEST, LONGEST = 8, 64 << 10

Span = tuple[int, int]

_FILLERS = b"*#_~+="
_JSON_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*')


class Secret:
    def __init__(self, given: bytes) -> None:
        if not SHORTEST <= len(given) <= LONGEST:
            raise UsageError(
                f"A secret must have from {SHORTEST} bytes to {LONGEST >> 10} KiB, so nothing was purged.",
                "give all of it" if len(given) < SHORTEST else "give one line of it, or purge its file by path",
            )
        self.forms = _forms(given)
        self.longest = max(map(len, self.forms))
        self.pairs = {pair for form in self.forms for pair in pairwise(form)}
        """The bytes that stand side by side in it."""
        # With a filler that is a part of the secret, overwriting could spell it anew.
        self._filler = bytes([next((c for c in _FILLERS if not any(c in form for form in self.forms)), _FILLERS[0])])

    def is_in(self, data: bytes) -> bool:
        return any(form in data for form in self.forms)

    def spans(self, data: bytes) -> Iterator[Span]:
        """Also those that overlap."""
        for form in self.forms:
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
        """Value by value, so that it stays JSON however it was escaped."""

        def mask(match: re.Match[str]) -> str:
            value = json.loads(match[0]) if match[0][0] == '"' else match[0]
            masked = self.masked_text(value)
            return match[0] if masked == value else json.dumps(masked, ensure_ascii=False)

        result = _JSON_VALUE.sub(mask, text)
        return "{}" if self.is_in(result.encode()) else result  # it spans several values

    def stand_ins(self, name: bytes) -> Iterator[bytes]:
        """The masked name, and then others like it for when that is taken."""
        masked, end = self.masked(name), max(end for _, end in self.spans(name))
        yield masked
        for number in count(2):
            digits = b"%d" % number
            yield masked[: end - len(digits)] + digits + masked[end:]


def _forms(raw: bytes) -> list[bytes]:
    """As it is, as history spells it in text, and in the encodings in which programs commonly store one."""
    texts = {paths.as_text(raw), paths.storable(raw.decode(errors="surrogateescape"))}
    for _ in range(2):
        texts |= {json.dumps(text, ensure_ascii=is_ascii)[1:-1] for text in texts for is_ascii in (True, False)}
    texts |= {json.dumps(paths.as_text(raw))[1:-1].replace("/", r"\/")}
    texts |= {quote(raw, safe) for safe in ("", "/", "!*'()")} | {quote_plus(raw), raw.hex()}
    texts |= {html.escape(paths.as_text(raw), with_quotes) for with_quotes in (True, False)}
    return sorted({raw, *(text.encode() for text in texts), *_in_base64(raw), *_in_utf16(raw)})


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
