"""Parses and edits JSON with comments. An edit changes one span, and keeps every other byte of the text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_BLANK = " \t\r\n"
_GAP = re.compile(r"(?:[ \t\r\n]+|//[^\r\n]*|/\*.*?\*/)*", re.DOTALL)
_SCALAR = re.compile(r'"(?:[^"\\\r\n]|\\.)*"|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null')
_NEWLINE = re.compile(r"\r\n|\r|\n")
_CLOSERS = {"{": "}", "[": "]"}
_DEEPEST = 100
BOM = "\ufeff"


class JsonError(Exception):
    def __init__(self, text: str, position: int, cause: str) -> None:
        super().__init__(cause)
        self.line, self.cause = line_of(text, position), cause


@dataclass
class JsonNode:
    value: object
    start: int
    end: int
    lead: int
    """Where its key starts, or `start` if it has no key."""
    key: str | None = None
    comma: int | None = None
    children: list["JsonNode"] = field(default_factory=list)

    def get(self, key: str) -> "JsonNode | None":
        return next((child for child in self.children if child.key == key), None)


def line_of(text: str, position: int) -> int:
    return len(_NEWLINE.findall(text, 0, position)) + 1


def newline_of(text: str) -> str:
    return found[0] if (found := _NEWLINE.search(text)) else "\n"


def is_blank(text: str) -> bool:
    return _skip(text, text.startswith(BOM)) == len(text)


def parse(text: str) -> JsonNode:
    root = _value(text, _skip(text, int(text.startswith(BOM))), 0)
    if (rest := _skip(text, root.end)) < len(text):
        raise _unexpected(text, rest, "the end of the file")
    return root


def comments(text: str) -> Iterator[int]:
    """The position of each comment, in text that parses."""
    position = 0
    while position < len(text):
        if text[position] == "/":
            yield position
            position = _skip(text, position)
        else:
            position = scalar.end() if (scalar := _SCALAR.match(text, position)) else position + 1


def padding(text: str, container: JsonNode) -> str:
    """The blanks before the container's closing bracket."""
    before = text[: container.end - 1]
    return before[len(before.rstrip(_BLANK)) :]


def pad(text: str, container: JsonNode, blanks: str) -> str:
    closer = container.end - 1
    return text[: closer - len(padding(text, container))] + blanks + text[closer:]


def append(text: str, container: JsonNode, key: str | None, value: object) -> str:
    """Adds a member in the file's own layout.

    `remove` undoes it exactly, except for the padding of an empty container.
    """
    newline, unit, blanks = newline_of(text), _unit(text), padding(text, container)
    label, point = "" if key is None else f"{json.dumps(key)}: ", container.end - 1 - len(blanks)
    last, is_open = container.children[-1] if container.children else None, bool(_NEWLINE.search(blanks))
    if last and not is_open:
        added = " " + label + json.dumps(value, ensure_ascii=False)
    else:
        outer = _indentation(text, container.start)
        inner = _indentation(text, last.lead) if last else outer + unit
        lines = (label + json.dumps(value, ensure_ascii=False, indent=unit)).split("\n")
        added = "".join(newline + inner + line for line in lines)
        if not is_open:
            return text[:point] + added + newline + outer + text[container.end - 1 :]
        point += len(blanks) - len(blanks.lstrip(" \t"))  # blanks that end a line stay on it
    head = text[: last.end] + "," + text[last.end : point] if last else text[:point]
    return head + added + text[point:]


def remove(text: str, container: JsonNode, child: JsonNode) -> str:
    """Removes a member, and keeps the comments around it."""
    before = text[: child.lead].rstrip(" \t")
    if opened := re.search(r"(\r\n|\r|\n)\Z", before):
        after = text[child.end if child.comma is None else child.comma + 1 :]
        # Otherwise the rest of its line could end up in a comment on the line above.
        before = before[: opened.start()] if _NEWLINE.match(after.lstrip(" \t")) else text[: child.lead]
    else:
        before = text[: child.lead].removesuffix(" ")
    if child.comma is not None:
        return before + text[child.end : child.comma] + text[child.comma + 1 :]
    if len(container.children) > 1 and (comma := container.children[-2].comma):
        before = before[:comma] + before[comma + 1 :]
    return before + text[child.end :]


def _unit(text: str) -> str:
    return found[1] if (found := re.search(r'[\r\n]([ \t]+)"', text)) else "  "


def _indentation(text: str, position: int) -> str:
    line = text[max(text.rfind("\n", 0, position), text.rfind("\r", 0, position)) + 1 : position]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap
    return gap.end()


def _value(text: str, start: int, depth: int) -> JsonNode:
    if text[start : start + 1] in _CLOSERS:
        return _container(text, start, depth)
    if not (scalar := _SCALAR.match(text, start)):
        raise _unexpected(text, start, "a value")
    try:
        return JsonNode(json.loads(scalar[0]), start, scalar.end(), start)
    except ValueError:
        cause = "a string holds a tab or a stray backslash" if text[start] == '"' else "a number is too long"
        raise JsonError(text, start, cause) from None


def _container(text: str, start: int, depth: int) -> JsonNode:
    if depth > _DEEPEST:
        raise JsonError(text, start, f"values are nested more than {_DEEPEST} deep")
    closer, position = _CLOSERS[text[start]], _skip(text, start + 1)
    children: list[JsonNode] = []
    members: dict[str | None, object] = {}
    while not text.startswith(closer, position):
        if children:
            if not text.startswith(",", position):
                raise _unexpected(text, position, f"a comma or {closer}")
            comma = children[-1].comma = position
            if text.startswith(closer, position := _skip(text, comma + 1)):
                raise JsonError(text, comma, f"JSON allows no comma before {closer}")
        child = (_member if closer == "}" else _value)(text, position, depth + 1)
        if child.key is not None and child.key in members:
            raise JsonError(text, position, f"the key {json.dumps(child.key)} appears twice")
        members[child.key] = child.value
        children.append(child)
        position = _skip(text, child.end)
    value = members if closer == "}" else [child.value for child in children]
    return JsonNode(value, start, position + 1, start, children=children)


def _member(text: str, start: int, depth: int) -> JsonNode:
    if not text.startswith('"', start):
        raise _unexpected(text, start, "a key in double quotes")
    key = _value(text, start, depth)
    if not text.startswith(":", colon := _skip(text, key.end)):
        raise _unexpected(text, colon, "a colon")
    member = _value(text, _skip(text, colon + 1), depth)
    member.key, member.lead = str(key.value), start
    return member


def _unexpected(text: str, position: int, wanted: str) -> JsonError:
    if position == len(text):
        return JsonError(text, len(text.rstrip(_BLANK)), f"the file ends where {wanted} should be")
    if text.startswith("/*", position):
        return JsonError(text, position, "a comment is not closed")
    if text[position] == '"' and not _SCALAR.match(text, position):
        return JsonError(text, position, "a string is not closed")
    return JsonError(text, position, f"found {text[position]!r} where {wanted} should be")
