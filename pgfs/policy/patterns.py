"""A policy's patterns for names, commands and text."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pgfs.errors import UsageError

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_CLUSTER = re.compile(r"-[A-Za-z0-9]{2,12}")
_CLASS = re.compile(r"\[!?+.[^\]]*+\]", re.DOTALL)


def check_glob(pattern: str) -> None:
    if not pattern.strip():
        raise UsageError("A pattern is empty.", "remove it, or write * for anything")
    if "[" in _CLASS.sub("", pattern):
        raise UsageError(f"The pattern {pattern!r} has a [ that is not closed.", "close it, or write [[] for a [")


def matches_name(patterns: Sequence[str], name: str | None) -> bool:
    return name is not None and any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def spellings(arguments: Sequence[str]) -> frozenset[str]:
    """The arguments, and with them each flag of a cluster such as -rf, and the --name of --name=value."""
    found = set(arguments)
    for argument in arguments:
        if argument.startswith("--"):
            found.add(argument.partition("=")[0])
        elif _CLUSTER.fullmatch(argument):
            found.update(f"-{letter}" for letter in argument[1:])
    return frozenset(found)


def searchable(text: str) -> str:
    """Normalises text for matching. A space at each end lets a pattern's spaces mark word boundaries."""
    return f" {' '.join(text.lower().split())} "


class Word:
    def __init__(self, alternatives: Sequence[str]) -> None:
        self.globs = [glob for glob in alternatives if any(special in glob for special in "*?[")]
        self.literals = frozenset(alternatives).difference(self.globs)

    def is_among(self, words: frozenset[str]) -> bool:
        if not self.literals.isdisjoint(words):
            return True
        return any(fnmatchcase(word, glob) for glob in self.globs for word in words)


class CommandPattern:
    def __init__(self, pattern: str) -> None:
        check_glob(pattern)
        first, *rest = words = _WORD.findall(pattern)
        if not {"&&", ";"}.isdisjoint(words) or any("" in word.removeprefix("!").split("|") for word in words):
            raise UsageError(
                f"The pattern {pattern!r} is not one simple command.",
                "write alternatives as a|b without spaces, and use `text` for what is piped into a command",
            )
        self.program = Word([name.rpartition("/")[2].lower() for name in _alternatives(first)])
        self.required = [Word(_alternatives(word)) for word in rest if not word.startswith("!")]
        self._forbidden = [Word(_alternatives(word[1:])) for word in rest if word.startswith("!")]

    def matches(self, program: str, arguments: frozenset[str]) -> bool:
        """`arguments` is the result of spellings()."""
        return (
            (program in self.program.literals or any(fnmatchcase(program, glob) for glob in self.program.globs))
            and all(word.is_among(arguments) for word in self.required)
            and not any(word.is_among(arguments) for word in self._forbidden)
        )


def _alternatives(word: str) -> list[str]:
    return _QUOTED.sub(lambda quoted: quoted[1] or quoted[2] or "", word).split("|")


class TextPattern:
    def __init__(self, pattern: str) -> None:
        check_glob(pattern)
        normal = re.sub(r"\s+", " ", pattern.lower())
        self._glob = f"*{normal}*"
        self._longest_literal = max(re.split(r"[*?]", _CLASS.sub("?", normal)), key=len)

    def is_in(self, text: str) -> bool:
        """`text` is the result of searchable()."""
        return self._longest_literal in text and fnmatchcase(text, self._glob)
