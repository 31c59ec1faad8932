"""Turns a line of a .gitignore into a regular expression. The libraries for that disagree with git on brackets."""

import re
from functools import lru_cache
from typing import NamedTuple

NOTHING = "(?!)"
"""What a bracket with an unknown class becomes."""

_CLASSES = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "blank": r" \t", "cntrl": r"\x00-\x1f\x7f", "digit": "0-9", "graph": "!-~",
    "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`{-~", "space": r" \t\n\r", "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}  # fmt: skip
_MEMBER = r"\[:(?P<named>[^\]]*):\]|(?P<low>\\.|[^\\])(?:-(?P<high>\\.|[^\\\]]))?"
_TOKEN = re.compile(r"\*+|\\.|\[(?>[!^]?)(?>\[:[^\]]*:\]|\\.|.)(?>\[:[^\]]*:\]|\\.|[^\]])*\]|.", re.DOTALL)


class Pattern(NamedTuple):
    includes: bool
    """It has no leading !."""
    expression: str
    """For a whole path, relative to the file's directory."""
    needs_directory: bool


def parse(line: str) -> Pattern | None:
    """None for a comment, and for a pattern that can match nothing."""
    body = re.sub(r"(\\.)| +\Z", r"\1", line, flags=re.DOTALL).removeprefix("!")
    needs_directory, body = body.endswith("/"), body.removesuffix("/")
    if line.startswith("#") or not (expression := expression_of(body.removeprefix("/"))):
        return None
    return Pattern(not line.startswith("!"), expression if "/" in body else f"(?:.*/)?{expression}", needs_directory)


@lru_cache(maxsize=1024)
def expression_of(glob: str) -> str | None:
    tokens, parts = ["/", *_TOKEN.findall(glob), "/"], []
    for position, token in enumerate(tokens[1:-1], 1):
        if token[0] == "*":
            is_name = tokens[position - 1] in ("/", r"\/") and tokens[position + 1] in ("/", r"\/")
            if not is_name or token == "*":
                parts.append("[^/]+" if is_name else "[^/]*")
            else:
                parts.append("(?:.*/)?" if position + 2 < len(tokens) else ".*" if position > 1 else ".+")
        elif token in ("[", "\\"):  # it is not closed
            return None
        elif token[0] == "[":
            parts.append(_bracket(token[1:-1]))
        elif not (token == "/" and parts[-1:] == ["(?:.*/)?"] and tokens[position - 1][0] == "*"):
            parts.append("[^/]" if token == "?" else re.escape(token[-1]))
    return "".join(parts)


def _bracket(inside: str) -> str:
    is_negated, members = inside[0] in "!^", []
    for match in re.finditer(_MEMBER, inside[is_negated:], re.DOTALL):
        if match["named"] is not None:
            if match["named"] not in _CLASSES:
                return NOTHING
            members.append(_CLASSES[match["named"]])
        else:
            low, high = match["low"][-1], (match["high"] or match["low"])[-1]
            members.append(f"{re.escape(low)}-{re.escape(max(low, high))}")
    return f"(?!/)[{'^' * is_negated}{''.join(members)}]"
