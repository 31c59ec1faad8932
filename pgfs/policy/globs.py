"""Patterns for paths, in gitignore's syntax: those that users give to pgfs, and those in git's own files."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from pgfs.errors import UsageError
from pgfs.model.git import wildmatch


class Globs:
    """The last pattern that matches a path, or a directory above it, decides."""

    def __init__(self, patterns: Sequence[str]) -> None:
        patterns = [re.sub(r"^(!?)\./", r"\1/", pattern) for pattern in patterns]
        translated = [_translate(pattern) for pattern in reversed(patterns)]
        self._runs: list[tuple[bool, Callable[[str], object]]] = [
            (includes, re.compile("|".join(expression for _, expression in run), re.DOTALL).match)
            for includes, run in groupby(translated, key=lambda pair: pair[0])
        ]
        self._anchored = [pattern.rstrip().strip("/").split("/") for pattern in patterns if _is_anchored(pattern)]
        self._segments = {segment for pattern in patterns for segment in pattern.removeprefix("!").rstrip().split("/")}

    def matches(self, path: str, is_directory: bool = False) -> bool:
        relative = path.strip("/")
        if not relative:
            return False
        if is_directory:
            relative += "/"
        for includes, match in self._runs:
            if match(relative):
                return includes
        return False

    def shape(self, path: str) -> tuple[tuple[bool, ...], ...]:
        """Which parts of the patterns match each name. Paths of the same shape match alike, and so does all below."""
        return tuple(tuple(_fits(segment, name) for segment in self._segments) for name in path.split("/"))

    def leads_to(self, directory: str) -> bool:
        """Whether a pattern that is anchored at the root could match below the directory."""
        names = [name for name in directory.split("/") if name]
        for segments in self._anchored:
            for name, segment in zip(names, segments, strict=False):
                if segment == "**":
                    return True
                if not _fits(segment, name):
                    break
            else:
                if len(segments) > len(names) or self.matches(directory, True):
                    return True
        return False


class IgnoreRule(NamedTuple):
    """A line of a .gitignore. As in git, and unlike Globs, it matches a directory but not the paths below it."""

    ignores: bool
    expression: re.Pattern[bytes]
    needs_directory: bool

    def matches(self, relative: bytes, is_directory: bool) -> bool:
        return (is_directory or not self.needs_directory) and self.expression.fullmatch(relative) is not None


def ignore_rules(content: bytes, ignores_case: bool = False) -> list[IgnoreRule]:
    """Parses a .gitignore. As in git, it matches bytes, and a line that is not a valid pattern matches nothing."""
    lines = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").decode("latin-1").split("\n")
    flags = re.DOTALL | re.IGNORECASE * ignores_case
    return [
        IgnoreRule(pattern.includes, re.compile(pattern.expression.encode("latin-1"), flags), pattern.needs_directory)
        for pattern in filter(None, map(wildmatch.parse, lines))
    ]


def _fits(segment: str, name: str) -> bool:
    return re.fullmatch(wildmatch.expression_of(segment) or "", name, re.DOTALL) is not None


def _is_anchored(pattern: str) -> bool:
    return "/" in pattern.rstrip().rstrip("/") and not pattern.startswith(("!", "**/"))


def _translate(pattern: str) -> tuple[bool, str]:
    """Whether the pattern includes, and its regular expression. Refuses a pattern that cannot match.

    git skips such a pattern, but in a policy that would silently leave a path unprotected.
    """
    body = pattern.removeprefix("!")
    if body.startswith("~/") or not {"..", "."}.isdisjoint(body.split("/")) or "//" in body:
        raise UsageError(f"The pattern {pattern!r} is not a path in the tree.", "start at the tree's root: /src/")
    if body[:1].isspace():
        raise UsageError(f"The pattern {pattern!r} begins with a space.", "remove the space, or put \\ before it")
    if re.search(r"\\[A-Za-z0-9]", body):
        raise UsageError(f"The pattern {pattern!r} has a \\ between names.", "separate directories with /")
    if re.search(r"(?<!\\)\{[^{}]*,[^{}]*\}", body):
        raise UsageError(f"The pattern {pattern!r} has alternatives in braces.", "give each as a pattern of its own")
    parsed = wildmatch.parse(pattern.rstrip("\t\r\n"))
    is_backwards = any(low > high for low, high in re.findall(r"([^][!^])-([^]])(?=[^[]*\])", body))
    if not (body.strip() and parsed) or is_backwards or wildmatch.NOTHING in parsed.expression:
        raise UsageError(
            f"The pattern {pattern!r} can match no path.",
            "write it as in .gitignore: close each [, put \\ before a leading #, and use ** for everything",
        )
    return parsed.includes, parsed.expression + ("/" if parsed.needs_directory else r"(?:/|\Z)")
