"""Reads which files make and ninja produce. The log cannot tell, since a recipe's writer is only `sh` or `cp`."""

import re
from functools import partial
from posixpath import normpath

MAKEFILES = (b"GNUmakefile", b"makefile", b"Makefile")
NINJA_LOG = b".ninja_log"

_ASSIGNMENT = re.compile(rb"^([\w.-]+)[ \t]*(\+|[:?]*)=([^#\n]*)", re.MULTILINE)
_RULE = re.compile(rb"^([^\t#:=\n][^#:=\n]*)::?([^#=;\n]*)(?:;|(?:#.*)?\n(?:#.*\n|\n)*\t)", re.MULTILINE)
"""Matches only a rule with a recipe: `main.c: config.h` alone does not make main.c."""
_REFERENCE = re.compile(rb"\$[({]([\w.-]+)[)}]")
_MOST_EXPANDED_BYTES = 4 << 20


class Recipes:
    """The targets of one Makefile or ninja log. Names are relative to that file's directory."""

    def __init__(self) -> None:
        self._targets: set[bytes] = set()
        self._patterns: list[tuple[bytes, bytes, bytes]] = []
        """For each pattern rule: the target's text before and after its %, and the first prerequisite with a %."""

    def read_makefile(self, text: bytes) -> None:
        """Expands plain variables. It runs nothing, so it misses targets that come from functions or included files."""
        text = text.replace(b"\r\n", b"\n").replace(b"\\\n", b" ").replace(b"\0", b"")
        values, room = dict[bytes, bytes](), _MOST_EXPANDED_BYTES

        def value_of(reference: re.Match[bytes]) -> bytes:
            nonlocal room
            value = values.get(reference[1], reference[0])
            room -= len(value)
            return value if room > 0 else reference[0]

        expanded = partial(_REFERENCE.sub, value_of)
        for name, operator, value in _ASSIGNMENT.findall(text):
            values[name] = (values.get(name, b"") + b" " if operator == b"+" else b"") + expanded(value.strip())
        for targets, prerequisites in _RULE.findall(text):
            if re.search(rb"\$[({][\w-]+\s", targets):
                continue  # a function's arguments are not targets
            for target in map(normpath, expanded(targets).split()):
                before, percent, after = target.partition(b"%")
                if not percent:
                    self._targets.add(target)
                elif needed := [word for word in expanded(prerequisites).split() if b"%" in word]:
                    self._patterns.append((before, after, needed[0]))

    def read_ninja_log(self, text: bytes) -> None:
        lines = (line.split(b"\t") for line in text.split(b"\n"))
        self._targets.update(normpath(fields[3]) for fields in lines if len(fields) == 5)

    def makes(self, name: bytes) -> bool:
        return name in self._targets

    def prerequisites(self, name: bytes) -> list[bytes]:
        """A pattern rule makes the name if one of these exists."""
        return [
            needed.replace(b"%", name[len(before) : len(name) - len(after)], 1)
            for before, after, needed in self._patterns
            if name.startswith(before) and name.endswith(after) and len(name) > len(before) + len(after)
        ]
