"""Prepares a tool call for the journal: removes secrets, limits its size, and escapes what PostgreSQL refuses."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping

from pgfs.model import credentials

REDACTED = "[redacted]"

_LOOKAHEAD = 4096
"""How far to search past the point where text is cut off, to recognise a secret that spans that point."""
_JSON_SIZE = 16 * 1024
_JSON_DEPTH = 16
_SHORTEST_SECRET = 8
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

# Each search takes linear time: it consumes what it scans, or scans a bounded stretch.
# No group is possessive, because early releases of Python 3.11 match those wrongly.
_SECRET_NAME = re.compile(
    r"""(?: pass(?:word|wd|phrase)s? | secrets? | token | credentials? | authorization | cookies?
          | (?:api|access|secret|private|signing|encryption|master|license|account|auth|app|client|role)_?key
          | (?:^|_)(?:pass|auth|jwt) | _(?:pwd|pat) | _sig | amz_signature | secret_key_base | session_?key
        ) (?:_(?:value|b64|base64|prod|production|dev|test|staging|old|new))? _?\d* $""",
    re.VERBOSE,
)
_SECRET_FILE = re.compile(credentials.SECRET_FILE)
_PUBLIC_KEY = re.compile(r"(?:PUBLIC|PRIMARY|FOREIGN|SORT|CACHE|PARTITION)_KEY$")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")

_VALUE = re.compile(
    r"""\\"(?P<escaped>(?:[^\\]|\\(?!"))*) | "(?P<double>(?:[^"\\]|\\.?)*) | '(?P<single>(?:[^']|'')*)
      | (?P<bare>(?:\\[^"]|[^\s"'`;&|\\]|[;&|](?![\s&|]|[\w.-]{1,40}=|$))+)""",
    re.VERBOSE | re.DOTALL,
)
_NOT_A_VALUE = re.compile(
    r"\$(?:[A-Za-z_]\w*|\{\w+\}|\{\{.*|\(.*)|\[redacted\]|(?:true|false|null|none|str|string|int|bool|[{\[(])[,):]{0,2}",
    re.IGNORECASE | re.DOTALL,
)
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?:(?:\\?["'])?\]?[ \t]*+(?:=>|:=|=(?!=)|:(?!:))[ \t]*+|(?P<gap>[ \t]++))"""
)
_HEADER_VALUE = re.compile(r"""(?:[^\r\n"'\\]|(?<==)\\?"[^"\r\n]{0,512}")+""")

_SAME_COMMAND = r"[^\n|;&]{0,300}?"
_BEFORE_VALUE = [
    re.compile(expression)
    for expression in (
        r"(?i)\b(?:password|identified(?: with \w{1,40})? by)\s++(?=')",
        rf"\b(?:mysql\w{{0,8}}|mariadb(?:-\w{{1,8}})?)\b{_SAME_COMMAND}\s-p(?=\S)",
        rf"\b(?:sshpass|login|mongo\w{{0,8}})\b{_SAME_COMMAND}\s-p[ \t]*+",
        rf"\bredis-cli\b{_SAME_COMMAND}\s-a[ \t]++",
        r"\b(?:echo(?: -n)?|printf(?: '?%s'?)?)[ \t]++(?=[^\n|]{1,300}\|[^\n|]{0,300}?(?:--password-stdin|\bsudo -S))",
        rf"\bsecret set\b{_SAME_COMMAND}\s(?:--body|-b)[ =]++",
        r"[?&]key=",
        r"\bmachine \S{1,256}+\s++login \S{1,256}+\s++password\s++",
        r"(?m)^(?:ENV|ARG) \w{0,64}(?:KEY|TOKEN|SECRET|PASSWORD)[ \t]++",
        r"(?i)(?:api_?key|token|secret|password)[ \t]*+:[ \t]*+(?:str|string)[ \t]*+=[ \t]*+(?=[\"'])",
        r"\bset[ \t]++(?:aws_secret_access_key|aws_session_token|\S{0,200}_authToken)[ \t]++",
    )
]
_SECRETS = [
    re.compile(expression)
    for expression in (
        r"(?s)(-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z0-9 ]{0,50}-----|\Z))",
        r"""://[^\s/:"']{0,256}+:([^\s/"']{1,2048})@""",
        r"""https?://([\w-]{20,256}+)@""",
        r"""\s(?:-u|--user|--proxy-user)[ =]?+(?:"[^\s:"]{0,128}+:([^"]++)|'[^\s:']{0,128}+:([^']++))""",
        r"""\s(?:-u|--user|--proxy-user)[ =]?+(?!\d++:\d++\s|\$\()[^\s:"']{1,128}+:(?!//)["']?([^\s"']++)""",
        r"\b[Bb]earer ([\w.~+/=-]{16,}+)",
        r"(?i)<(?:password|secret|token|api_?key)>([^<]{1,2048}+)<",
        r"hooks\.slack\.com/services/([\w/]++)",
        r"""(?x)(?<![A-Za-z0-9_-])(
            eyJ[\w-]{8,}+(?:\.[\w-]*+){0,4}
          | (?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|sk-|pypi-|AIza|ya29\.|GOCSPX-|dckr_pat_)[\w-]{16,}+
          | (?:npm_|hf_|do[por]_v1_|whsec_|shpat_|[sr]k_(?:live|test)_)[A-Za-z0-9]{20,}+
          | (?:AKIA|ASIA)[A-Z0-9]{16}
          | SG\.[\w-]{16,}+\.[\w-]*+
          | AGE-SECRET-KEY-\w++
          | pgfs-key-[0-9a-f]{64}
        )""",
    )
]


def redact(text: str, known: Collection[str] = (), limit: int = 4096) -> str:
    """Replaces secrets, and cuts the text to `limit` characters. The marker of a cut may exceed a tiny limit."""
    spans = _find_secrets(text[: limit + _LOOKAHEAD + max(map(len, known), default=0)], known)
    kept, end = _fill(text, spans, limit)
    if end < len(text):
        kept, end = _fill(text, spans, max(0, limit - len(_marker(len(text), "characters"))))
        kept += _marker(len(text) - end, "characters")
    return _UNSTORABLE.sub("\ufffd", kept)


def _marker(count: int, things: str) -> str:
    return f"[... {count} more {things}]"


def _fill(text: str, spans: list[tuple[int, int]], room: int) -> tuple[str, int]:
    """The redacted beginning that fits, and where in the text it ends."""
    kept, position, horizon = "", 0, min(len(text), room)
    for start, end in [*spans, (len(text), len(text))]:
        # Room that a long secret frees is not used: the text that far on has not been searched.
        plain = text[position : min(start, horizon, position + room - len(kept))]
        kept, position = kept + plain, position + len(plain)
        if position < start or start == end or len(kept) + len(REDACTED) > room:
            break
        kept, position = kept + REDACTED, end
    return kept, position


def redact_json(value: object, known: Collection[str] = ()) -> object:
    return _Copy(known).of(value, _JSON_DEPTH, is_secret=False)


class _Copy:
    def __init__(self, known: Collection[str]) -> None:
        self._known = known
        self._room = _JSON_SIZE

    def of(self, value: object, depth: int, is_secret: bool) -> object:
        self._room -= 8
        if value is None or isinstance(value, bool):
            return value
        if is_secret:
            return self._text(REDACTED)
        if isinstance(value, dict | list | tuple):
            if not depth:
                return self._text("[... nested too deeply]")
            return self._object(value, depth - 1) if isinstance(value, dict) else self._array(value, depth - 1)
        if isinstance(value, int) and value.bit_length() > 256:
            return self._text("[... a very large number]")
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            self._room -= len(str(value))
            return value
        return self._text(str(value))

    def _object(self, value: dict[object, object], depth: int) -> dict[str, object]:
        copy: dict[str, object] = {}
        label = value.get("name", value.get("key"))
        is_secret_file = bool(_SECRET_FILE.search(str(value.get("file_path"))[-256:]))
        is_secret_pair = isinstance(label, str) and _is_secret_name(label)
        for key, item in value.items():
            if self._room <= 0:
                copy["..."] = _marker(len(value) - len(copy), "keys")
                break
            name = self._text(str(key), limit=200)
            if name in copy:
                name += f" ({len(copy)})"
            is_content = is_secret_file and key in ("content", "old_string", "new_string", "edits")
            is_secret = is_content or _is_secret_name(str(key)) or (is_secret_pair and key == "value")
            copy[name] = self.of(item, depth, is_secret)
        return copy

    def _array(self, value: list[object] | tuple[object, ...], depth: int) -> list[object]:
        copy: list[object] = []
        previous: object = None
        for item in value:
            if self._room <= 0:
                copy.append(_marker(len(value) - len(copy), "items"))
                break
            copy.append(self.of(item, depth, _is_secret_argument(value[0], previous, item)))
            previous = item
        return copy

    def _text(self, text: str, limit: int = 4096) -> str:
        limit = min(limit, max(self._room, 64))
        while True:
            kept = redact(text, self._known, limit)
            size = len(json.dumps(kept, ensure_ascii=False).encode())
            if size <= self._room or limit <= 64:
                self._room -= size
                return kept
            limit //= 2


def secret_values(environment: Mapping[str, str]) -> list[str]:
    """The secrets in an environment, for redact()'s `known`. Short ones would match ordinary text."""
    values = {value.strip() for name, value in environment.items() if _is_secret_name(name)}
    return sorted(value for value in values if len(value) >= _SHORTEST_SECRET)


def digest(value: object) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=str)
    return hashlib.sha256(canonical.encode("utf-8", "surrogatepass")).hexdigest()


def _is_secret_name(name: str) -> bool:
    name = name[-64:]
    if name.isupper() and name.endswith("_KEY"):
        return not _PUBLIC_KEY.search(name)
    return bool(_SECRET_NAME.search(_CAMEL_HUMP.sub("_", name).lower().replace("-", "_").replace(".", "_")))


def _is_secret_argument(program: object, previous: object, argument: object) -> bool:
    """For a command that is given as a list, where an option and its value are apart."""
    if not isinstance(previous, str) or not isinstance(argument, str):
        return False
    if previous in ("-u", "--user"):
        return ":" in argument
    if program in ("mysql", "mysqldump", "mariadb") and argument.startswith("-p"):
        return len(argument) > 2
    return previous.startswith("--") and "=" not in previous and _is_secret_name(previous)


def _find_secrets(text: str, known: Collection[str]) -> list[tuple[int, int]]:
    """The start and end of each secret, in order and without overlap."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted([*_by_value(text, known), *_by_name(text), *_by_form(text)]):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def _by_value(text: str, known: Collection[str]) -> Iterator[tuple[int, int]]:
    for secret in filter(None, known):
        end = 0
        while (start := text.find(secret, end)) >= 0:
            end = start + len(secret)
            yield start, end


def _by_name(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while named := _NAMED.search(text, position):
        name, position = named["name"], named.end()
        if named["gap"] and (not name.startswith("--") or name.startswith("--no-") or text.startswith("-", position)):
            continue
        if not _is_secret_name(name):
            continue
        if name.lower().endswith(("authorization", "cookie")) and (header := _HEADER_VALUE.match(text, position)):
            position = header.end()
            if not _NOT_A_VALUE.fullmatch(header[0].split(" ", 1)[-1]):
                yield header.span()
        else:
            start, position = _value_at(text, position)
            yield start, position


def _by_form(text: str) -> Iterator[tuple[int, int]]:
    for expression in _BEFORE_VALUE:
        position = 0
        while before := expression.search(text, position):
            start, position = _value_at(text, before.end())
            yield start, position
    for expression in _SECRETS:
        for match in expression.finditer(text):
            group = match.lastindex or 0
            if not _NOT_A_VALUE.fullmatch(match[group]):
                yield match.span(group)


def _value_at(text: str, position: int) -> tuple[int, int]:
    """An empty span where there is only a variable's name, or the like."""
    value = _VALUE.match(text, position)
    if value is None or value.lastgroup is None:
        return position, position
    start, end = value.span(value.lastgroup)
    return (end, end) if _NOT_A_VALUE.fullmatch(text, start, end) else (start, end)
