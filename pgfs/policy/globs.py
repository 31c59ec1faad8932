"""Patterns for paths, in gitignore's syntax: those that users give to pgfs, and those in git's own files."""

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pgfs.errors import UsageError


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

    def leads_to(self, directory: str) -> bool:
        """Whether a pattern that is anchored at the root could match below the directory."""
        names = [name for name in directory.split("/") if name]
        for segments in self._anchored:
            for name, segment in zip(names, segments, strict=False):
                if segment == "**":
                    return True
                if not fnmatchcase(name, _as_fnmatch(segment)):
                    break
            else:
                if len(segments) > len(names) or self.matches(directory, True):
                    return True
        return False


class IgnoreRule(NamedTuple):
    """A line of a .gitignore. As in git, and unlike Globs, it matches a directory but not the paths below it."""

    ignores: bool
    expression: re.Pattern[str]
    needs_directory: bool

    def matches(self, relative: str, is_directory: bool) -> bool:
        match = self.expression.search(relative)
        # pathspec has a named group for all below a directory.
        return match is not None and match.lastgroup is None and (is_directory or not self.needs_directory)


def ignore_rules(content: bytes) -> list[IgnoreRule]:
    """Parses a .gitignore. As in git, a line that is not a valid pattern matches nothing."""
    rules = []
    for line in os.fsdecode(content.removeprefix(b"\xef\xbb\xbf")).replace("\r\n", "\n").split("\n"):
        needs_directory = line.rstrip(" ").endswith("/")
        if compiled := _compile(line.rstrip(" ")[:-1] if needs_directory else line):
            rules.append(IgnoreRule(*compiled, needs_directory))
    return rules


def _is_anchored(pattern: str) -> bool:
    return "/" in pattern.rstrip().rstrip("/") and not pattern.startswith(("!", "**/"))


@lru_cache(maxsize=1024)
def _as_fnmatch(segment: str) -> str:
    unescaped = re.sub(r"\\(.)", lambda escape: f"[{escape[1]}]" if escape[1] in "*?[" else escape[1], segment)
    return unescaped.replace("[^", "[!")


def _compile(pattern: str) -> tuple[bool, re.Pattern[str]] | None:
    """Whether the pattern includes (it has no !), and its regular expression. None if it can match nothing."""
    from pathspec import GitIgnoreSpec  # slow to import, and most mounts and commands have no pattern

    try:
        compiled = next(iter(GitIgnoreSpec.from_lines([pattern]).patterns), None)
    except (ValueError, re.error):
        return None
    if compiled is None or compiled.regex is None:
        return None
    return bool(compiled.include), re.compile(compiled.regex.pattern, re.DOTALL)  # a name may hold a newline


def _translate(pattern: str) -> tuple[bool, str]:
    """Like _compile, but returns source text to join with others, and refuses a pattern that cannot match.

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
    if not (body.strip() and (compiled := _compile(pattern))):
        raise UsageError(
            f"The pattern {pattern!r} can match no path.",
            "write it as in .gitignore: close each [, put \\ before a leading #, and use ** for everything",
        )
    expression = re.sub(r"\(\?P<\w+>", "(?:", compiled[1].pattern)
    return compiled[0], expression if expression.startswith("^") else f".*?{expression}"
