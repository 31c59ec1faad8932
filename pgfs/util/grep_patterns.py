"""Compiles patterns in the syntax of `grep -E`, which Python's differs from in a few places."""

import re
import warnings
from collections.abc import Sequence

from pgfs.errors import UsageError

_CLASSES = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "cntrl": r"\x00-\x1f\x7f", "digit": "0-9",
    "graph": "!-~", "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`{-~", "space": r"\s", "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}  # fmt: skip
_TRANSLATIONS = {f"[:{name}:]": members for name, members in _CLASSES.items()}
_TRANSLATIONS |= {r"\<": r"\b(?=\w)", r"\>": r"\b(?<=\w)"}
_GREP_SYNTAX = re.compile(r"\\.|\[:[a-z]+:\]")
_LEADING_FLAGS = re.compile(r"(?:\(\?[aimsux]+\))*")


def compiled(
    patterns: Sequence[str], ignore_case: bool = False, fixed: bool = False, word: bool = False
) -> list[re.Pattern[str]]:
    """As in grep, each line of a pattern is a pattern."""
    result = []
    for given in (line for pattern in patterns for line in pattern.split("\n")):
        # Python would silently misread [[:alpha:]] and \<, and the search would miss what was meant.
        text = re.escape(given) if fixed else _GREP_SYNTAX.sub(lambda m: _TRANSLATIONS.get(m[0], m[0]), given)
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(text)
                if word and (flags := _LEADING_FLAGS.match(text)):
                    text = rf"{flags[0]}(?<!\w)(?:{text[flags.end() :]})(?!\w)"
                result.append(re.compile(text, re.IGNORECASE if ignore_case else 0))
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise UsageError(
                f'"{given}" is not a regular expression: {getattr(error, "msg", error)}.',
                "put a backslash before special characters, or search for the text itself with -F",
            ) from None
    return result
