"""Patterns for paths, in gitignore's syntax."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import groupby

from pathspec import GitIgnoreSpec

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


def _is_anchored(pattern: str) -> bool:
    return "/" in pattern.rstrip().rstrip("/") and not pattern.startswith(("!", "**/"))


@lru_cache(maxsize=1024)
def _as_fnmatch(segment: str) -> str:
    unescaped = re.sub(r"\\(.)", lambda escape: f"[{escape[1]}]" if escape[1] in "*?[" else escape[1], segment)
    return unescaped.replace("[^", "[!")


def _translate(pattern: str) -> tuple[bool, str]:
    """Whether the pattern includes, and its expression. Git skips a pattern that cannot match; a guard must not."""
    body = pattern.removeprefix("!")
    if body.startswith("~/") or not {"..", "."}.isdisjoint(body.split("/")) or "//" in body:
        raise UsageError(f"The pattern {pattern!r} is not a path in the tree.", "start at the tree's root: /src/")
    if body[:1].isspace():
        raise UsageError(f"The pattern {pattern!r} begins with a space.", "remove the space, or put \\ before it")
    if re.search(r"\\[A-Za-z0-9]", body):
        raise UsageError(f"The pattern {pattern!r} has a \\ between names.", "separate directories with /")
    if re.search(r"(?<!\\)\{[^{}]*,[^{}]*\}", body):
        raise UsageError(f"The pattern {pattern!r} has alternatives in braces.", "give each as a pattern of its own")
    try:
        compiled = list(GitIgnoreSpec.from_lines([pattern]).patterns) if body.strip() else []
    except (ValueError, re.error):
        compiled = []
    if not compiled or compiled[0].regex is None:
        raise UsageError(
            f"The pattern {pattern!r} can match no path.",
            "write it as in .gitignore: close each [, put \\ before a leading #, and use ** for everything",
        )
    expression = re.sub(r"\(\?P<\w+>", "(?:", str(compiled[0].regex.pattern))
    return bool(compiled[0].include), expression if expression.startswith("^") else f".*?{expression}"
