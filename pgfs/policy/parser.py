"""Parses a policy file into a Policy. Anything that it does not understand is refused, with its line number."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from importlib.resources import files
from typing import Any, get_args

from pgfs.errors import UsageError
from pgfs.model.policy import (
    LONGEST_WAIT,
    RISKS,
    Agents,
    Brake,
    Policy,
    Reader,
    ReviewPolicy,
    Right,
    Rule,
    SavepointPolicy,
    Scope,
)
from pgfs.policy.globs import Globs
from pgfs.policy.patterns import CommandPattern, check_glob
from pgfs.policy.toml_lines import Place, line_of
from pgfs.util import durations

LARGEST = 256 * 1024


_Reader = Callable[[object, Place], Any]


class _Fault(Exception):
    def __init__(self, place: Place, cause: str, hint: str) -> None:
        self.place, self.cause, self.hint = place, cause, hint


def template() -> str:
    return files("pgfs.policy").joinpath("template.toml").read_text(encoding="utf-8")


def decode(content: bytes, source: str) -> str:
    """The text as it is stored: without a byte order mark, and with \\n at the end of a line."""
    encoding = json.detect_encoding(content)  # UTF-8, 16 or 32, with or without the mark; not specific to JSON
    if len(content) > LARGEST:
        line = content[:LARGEST].decode(encoding, "replace").count("\n") + 1
        raise _refusal(source, line, f"the file is larger than {LARGEST // 1024} KiB", "check that this is the policy")
    try:
        text = re.sub(
            r"\r+\n?", lambda ends: "\n" if "\n" in ends[0] else "\n" * len(ends[0]), content.decode(encoding)
        )
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise _refusal(source, line, "this is not UTF-8 text", "save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise _refusal(source, line, "there is a NUL character", "save the file as plain text in UTF-8")
    return text


def parse(content: bytes, source: str) -> Policy:
    text = decode(content, source)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_refusal(source, text, str(error)) from None
    except (RecursionError, ValueError):
        lines = text.split("\n")
        longest = lines.index(max(lines, key=len)) + 1
        raise _refusal(source, longest, "a value is too long or too deeply nested", "simplify it") from None
    try:
        return _policy(document)
    except _Fault as fault:
        raise _refusal(source, line_of(text, fault.place), fault.cause, fault.hint) from None


def _refusal(source: str, line: int, cause: str, hint: str) -> UsageError:
    return UsageError(f"{source}, line {line}: {cause}.", hint)


def _syntax_refusal(source: str, text: str, message: str) -> UsageError:
    cause, _, position = message.rpartition(" (at ")
    lines = text.rstrip().split("\n")
    numbered = re.match(r"line (\d+)", position)
    number = min(int(numbered[1]), len(lines)) if numbered else len(lines)
    line = lines[number - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = 'use straight quotes (") in place of curly ones'
    elif unseen := re.search("[\u00a0\u200b\u202f\u3000\ufeff]", line):
        hint = f"remove the invisible character U+{ord(unseen[0]):04X}"
    elif re.search(r"=\s*(?:True|False|TRUE|FALSE)\b", line):
        hint = "write true and false in lower case"
    elif "twice" in cause or "overwrite" in cause:
        hint = "give each key once, and begin each rule with [[rule]] and each scope with [[scope]]"
    elif "\\" in line:
        hint = "put text that has a \\ in single quotes"
    else:
        hint = 'write TOML: key = "text in quotes", lists in [ , ], comments after #'
    shown = line.strip()[:60]
    return _refusal(source, number, f"{cause[:1].lower()}{cause[1:]}, in {shown!r}", hint)


def _name(place: Place) -> str:
    return next(part for part in reversed(place) if isinstance(part, str))


def _wrong(value: object, place: Place, expected: str, example: str) -> _Fault:
    kinds: dict[type, str] = {list: "a list", dict: "a table", bool: str(value is True).lower(), str: repr(value)[:60]}
    given = kinds.get(type(value)) or str(value)[:60]
    return _Fault(place, f"{_name(place)} must be {expected}, not {given}", f"write it like {example}")


def _suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"


def _checked(check: Callable[[str], Any], text: str, place: Place) -> Any:
    try:
        return check(text)
    except UsageError as error:
        raise _Fault(place, error.cause[:1].lower() + error.cause[1:].removesuffix("."), error.hint) from None


def _flag(value: object, place: Place) -> bool:
    if not isinstance(value, bool):
        raise _wrong(value, place, "true or false", f"{_name(place)} = true")
    return value


def _text(value: object, place: Place) -> str:
    if not isinstance(value, str):
        raise _wrong(value, place, "text in quotes", f'{_name(place)} = "..."')
    if not value.strip() or "\0" in value:
        raise _Fault(place, f"{_name(place)} has text that is empty or holds a NUL", "fill it in, or remove it")
    return value


def _is_off(value: object) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "off")


def _count(value: object, place: Place) -> int:
    if _is_off(value):
        return 0
    if type(value) is not int or not 0 <= value < 2**31:
        raise _wrong(value, place, 'a whole number from 0 up, or "off"', f"{_name(place)} = 200")
    return value


def _interval(value: object, place: Place) -> float:
    if _is_off(value):
        return 0
    if isinstance(value, str):
        return float(_checked(durations.seconds, value, place))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= durations.LONGEST:
        raise _wrong(value, place, "a duration", f'{_name(place)} = "90s"')
    return value


def _period(value: object, place: Place) -> float:
    if not (length := _interval(value, place)):
        raise _Fault(place, f"{_name(place)} cannot be 0 or off", 'give a duration such as "90s"')
    return length


def _wait(value: object, place: Place) -> float:
    # "off" could mean never to wait, or to wait for ever.
    if _is_off(value) or (length := _interval(value, place)) > LONGEST_WAIT:
        longest = f"{LONGEST_WAIT // 60}m"
        raise _Fault(place, f"{_name(place)} must be between 0 and {longest}", f'use "{longest}", or 0 not to wait')
    return length


def _one_of(choices: Collection[str]) -> _Reader:
    def read(value: object, place: Place) -> str:
        word = _text(value, place).strip().lower().replace("_", "-")
        if word not in choices:
            raise _Fault(place, f"{_name(place)} cannot be {value!r}", _suggestion(word, choices))
        return word

    return read


def _several(read_one: _Reader) -> _Reader:
    def read(value: object, place: Place) -> tuple[object, ...]:
        if isinstance(value, list):
            return tuple(read_one(item, (*place, index)) for index, item in enumerate(value))
        return (read_one(value, place),)

    return read


def _patterns(check: Callable[[str], object]) -> _Reader:
    def read(value: object, place: Place) -> str:
        pattern = _text(value, place)
        _checked(check, pattern, place)
        return pattern

    return _several(read)


def _table(value: object, place: Place, readers: Mapping[str, _Reader]) -> dict[str, Any]:
    if not isinstance(value, dict):
        header = f"[[{_name(place)}]]" if readers in (_RULE, _SCOPE, _READER) else f"[{_name(place)}]"
        raise _wrong(value, place, "a table", f"{header}, with its keys on the lines below")
    fields: dict[str, Any] = {}
    for spelled, item in value.items():
        key, inner = spelled.lower().replace("-", "_"), (*place, spelled)
        if key not in readers:
            where = f" in {_name(place)}" if place else ""
            raise _Fault(inner, f"there is no key {spelled!r}{where}", _hint_for_unknown(key, readers))
        if key in fields:
            raise _Fault(inner, f"{key} is given twice, here as {spelled!r}", "keep to one spelling, and give it once")
        fields[key] = readers[key](item, inner)
    return fields


def _hint_for_unknown(key: str, readers: Mapping[str, _Reader]) -> str:
    if not difflib.get_close_matches(key, readers, cutoff=0.8):
        for home, keys in _HOMES.items():
            if key in keys:
                return f"move it {home}"
    return _suggestion(key, readers)


def _rule(value: object, place: Place) -> Rule:
    fields = _table(value, place, _RULE)
    conditions = {key: fields[key] for key in ("command", "text", "tool", "path", "actor") if key in fields}
    if not conditions:
        raise _Fault(place, "this rule has no condition", "give it a command, text, tool, path or actor")
    for key, patterns in conditions.items():
        if not patterns:
            raise _Fault(place, f"this rule's {key} is an empty list", "give a pattern, or remove the key")
    if "risk" not in fields:
        raise _Fault(place, "this rule has no risk", 'add risk = "low", "medium", "high" or "critical"')
    fields.setdefault("name", next(iter(conditions.values()))[0])
    if "inverse" in fields and not fields.setdefault("outside", True):
        raise _Fault(place, "this rule has an inverse, but outside = false", "remove one of the two")
    return Rule(**fields)


def _scope(value: object, place: Place) -> Scope:
    fields = _table(value, place, _SCOPE)
    if not fields.get("actor") or "paths" not in fields:
        raise _Fault(place, "a scope needs both actor and paths", 'write actor = "NAME" and paths = ["/src/"]')
    return Scope(**fields)


def _reader(value: object, place: Place) -> Reader:
    fields = _table(value, place, _READER)
    if not fields.get("command"):
        raise _Fault(place, "a reader needs a command", 'write command = "vite"')
    return Reader(**fields)


def _checks(value: object, place: Place) -> dict[str, str]:
    if not isinstance(value, dict):
        raise _wrong(value, place, "a table", '[review.checks], with tests = "pytest" below')
    seen: set[str] = set()
    for name in value:
        if not name.strip() or not name.isprintable():
            raise _Fault((*place, name), f"{name!r} cannot name a check", "use a name such as tests")
        if name.lower() in seen:
            raise _Fault((*place, name), f"the check {name!r} is given twice", "give each check a name of its own")
        if name.lower().replace("-", "_") in {*_REVIEW, *_TOP}:
            raise _Fault((*place, name), f"{name} is a setting, not a check", "move it above [review.checks]")
        seen.add(name.lower())
    return {name: _text(command, (*place, name)) for name, command in value.items()}


def _section(build: Callable[..., object], readers: Mapping[str, _Reader]) -> _Reader:
    return lambda value, place: build(**_table(value, place, readers))


def _policy(document: dict[str, Any]) -> Policy:
    fields = _table(document, (), _TOP)
    lists = {f"{key}s": fields.pop(key, ()) for key in ("rule", "scope", "reader")}
    return Policy(**lists, **fields)


_GLOBS = _patterns(check_glob)
_PATHS = _patterns(lambda pattern: Globs([pattern]))
_RULE: dict[str, _Reader] = {
    "name": _text,
    "risk": _one_of(RISKS),
    "command": _patterns(CommandPattern),
    "text": _GLOBS,
    "tool": _GLOBS,
    "path": _PATHS,
    "actor": _GLOBS,
    "outside": _flag,
    "inverse": _text,
    "refuse": _flag,
}
_SCOPE: dict[str, _Reader] = {"actor": _GLOBS, "paths": _PATHS, "enforce": _flag}
_READER: dict[str, _Reader] = {"command": _patterns(CommandPattern), "paths": _PATHS}
_AGENTS: dict[str, _Reader] = {"may": _several(_one_of(get_args(Right))), "people": _GLOBS}
_BRAKE: dict[str, _Reader] = {"deletions": _count, "window": _period, "pause": _flag, "ignore": _PATHS}
_SAVEPOINTS: dict[str, _Reader] = {"after_task": _flag, "every": _interval, "quiet": _interval, "transcript": _flag}
_REVIEW: dict[str, _Reader] = {
    "required": _flag,
    "into": _GLOBS,
    "max_risk": _one_of(RISKS),
    "timeout": _period,
    "checks": _checks,
}
_TOP: dict[str, _Reader] = {
    "fail_closed": _flag,
    "approval_timeout": _wait,
    "default_rules": _flag,
    "protected": _PATHS,
    "unreadable": _PATHS,
    "reader": _several(_reader),
    "rule": _several(_rule),
    "scope": _several(_scope),
    "agents": _section(Agents, _AGENTS),
    "brake": _section(Brake, _BRAKE),
    "savepoints": _section(SavepointPolicy, _SAVEPOINTS),
    "review": _section(ReviewPolicy, _REVIEW),
}
_HOMES = {
    "to the top of the file, above the first [table]": _TOP,
    "below [[rule]]": _RULE,
    "below [[scope]]": _SCOPE,
    "below [[reader]]": _READER,
    "below [agents]": _AGENTS,
    "below [brake]": _BRAKE,
    "below [savepoints]": _SAVEPOINTS,
    "below [review]": _REVIEW,
}
