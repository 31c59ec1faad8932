"""What an agent may not read: a policy's unreadable paths, and the programs that it lets through."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from pgfs.model.limits import LAYER
from pgfs.model.policy import Policy
from pgfs.policy.globs import Globs
from pgfs.policy.patterns import CommandPattern, spellings

_INTERPRETER = re.compile(r"(python|pypy|node|nodejs|bun|ruby|perl|php|sh|bash|dash|zsh)[\d.]*")
_INLINE_CODE = re.compile(r"-[A-Za-z]*[ceEpr].*|--(eval|print).*|-", re.DOTALL)


class Unreadable:
    def __init__(self, policy: Policy) -> None:
        self._paths = Globs(policy.unreadable)
        self.shape = self._paths.shape
        self._readers = [
            ([CommandPattern(pattern) for pattern in reader.command], Globs(reader.paths)) for reader in policy.readers
        ]
        self.has_readers = bool(self._readers)

    def matches(self, path: str, is_directory: bool = False) -> bool:
        return self._paths.matches(path, is_directory) and not path.startswith(f"{LAYER}/")

    def objection_to_moving(self, path: str, is_directory: bool) -> str | None:
        if self.matches(path, is_directory):
            return "it is unreadable"
        return "it leads to an unreadable path" if is_directory and self._paths.leads_to(path) else None

    def lets_through(self, commands: Iterable[Sequence[str]], path: str) -> bool:
        """`commands` are the arguments of a process and of its ancestors."""
        patterns = [pattern for patterns, paths in self._readers if paths.matches(path) for pattern in patterns]
        return any(
            pattern.matches(program.rpartition("/")[2].lower(), spellings(arguments))
            for command in commands
            for program, *arguments in _readings(command)
            for pattern in patterns
        )


def reason(path: str, matched: Collection[str]) -> str:
    return "it is unreadable" if path in matched else f"it has had the unreadable path {min(matched)}"


def _readings(command: Sequence[str]) -> Iterator[Sequence[str]]:
    """The command, and the script or module that it runs if it is an interpreter.

    Unlike a rule, this never looks inside `sh -c`: naming a program there must not let the rest of the script through.
    """
    words = [word for word in command if word]
    if len(words) == 1:  # a title that the process gave itself, as npm does
        words = words[0].split()
    if words:
        yield words
    if words and _INTERPRETER.fullmatch(words[0].rpartition("/")[2]):
        for index, word in enumerate(words[1:], 1):
            if _INLINE_CODE.fullmatch(word):
                return
            if not word.startswith("-"):
                yield words[index:]
                return
