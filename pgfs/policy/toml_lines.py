"""Finds the line of a key or a value in a TOML document, which tomllib does not tell."""

import re
import tomllib
from collections.abc import Iterator

Place = tuple[str | int, ...]
"""Keys and indexes, from the top of the document."""

_TOKEN = re.compile(
    r'''\s+ | \#[^\n]*
    | (?P<token> """(?:\\.|[^\\])*?"{3,5} | \'\'\'.*?'{3,5} | "(?:\\.|[^"\\])*" | '[^']*'
               | \d{4}-\d\d-\d\d[ ]\d\d:[^\s,\]}\#]* | [\[\]{}=,] | [^\s\[\]{}=,"'\#]+ )''',
    re.VERBOSE | re.DOTALL,
)


def line_of(document: str, place: Place) -> int:
    """The document must be valid TOML. If it has no such place, this gives the line of the nearest enclosing one."""
    lines = _Walk(document).lines
    while place and place not in lines:
        place = place[:-1]
    return lines.get(place, 1)


def _tokens(document: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(document):
        if match["token"]:
            yield match["token"], line
        line += match[0].count("\n")


class _Walk:
    def __init__(self, document: str) -> None:
        self.lines: dict[Place, int] = {}
        self._last_index: dict[Place, int] = {}
        self._tokens = _tokens(document)
        self._token, self._line = "", 1
        self._advance()
        table: Place = ()
        while self._token:
            if self._token == "[":
                table = self._header()
            else:
                self._pair(table)

    def _advance(self) -> None:
        self._token, self._line = next(self._tokens, ("", self._line))

    def _skip(self, token: str) -> bool:
        found = self._token == token
        if found:
            self._advance()
        return found

    def _key(self, table: Place, end: str) -> Place:
        spelled, line = "", self._line
        while self._token and not self._skip(end):
            spelled += self._token
            self._advance()
        nested = tomllib.loads(f"{spelled} = 0")
        while nested:
            if table in self._last_index:
                table = (*table, self._last_index[table])
            ((name, nested),) = nested.items()
            table = (*table, name)
            self.lines.setdefault(table, line)
        return table

    def _header(self) -> Place:
        line = self._line
        self._advance()
        is_array = self._skip("[")
        table = self._key((), "]")
        if is_array:
            self._advance()
            self._last_index[table] = self._last_index.get(table, -1) + 1
            table = (*table, self._last_index[table])
            self.lines[table] = line
        return table

    def _pair(self, table: Place) -> None:
        self._value(self._key(table, "="))

    def _value(self, place: Place) -> None:
        self.lines.setdefault(place, self._line)
        if self._skip("["):
            index = 0
            while self._token and not self._skip("]"):
                self._value((*place, index))
                self._skip(",")
                index += 1
        elif self._skip("{"):
            while self._token and not self._skip("}"):
                self._pair(place)
                self._skip(",")
        else:
            self._advance()
