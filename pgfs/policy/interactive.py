"""Recognises a command that waits for typed input, such as a bare `bash`, `python` or `psql`.

An agent can type into such a program without another tool call, so no rule sees what it goes on to run.
"""

import itertools
import re
from collections.abc import Sequence

from pgfs.policy.patterns import spellings
from pgfs.policy.shell import ShellCommand
from pgfs.policy.wrappers import unwrap

_INTERPRETER = re.compile(
    r"(python|pypy|ipython|lua|ruby|perl|php)[\d.]*|node|nodejs|deno|ts-node|tsx|irb|pry|iex|erl|ghci|julia|r|jshell"
    r"|scala|clj|pwsh|nu|csh|tcsh"
)
_ONE_SHOT = frozenset({"-v", "-V", "-h", "-e", "-E", "-p", "-m", "-c", "--eval", "--print", "--test", "--run"})
_WITH_VALUE = re.compile(r"-[cdefhpuDPUWX]")
_STAYS_OPEN = frozenset({"-i", "--interactive"})
_CLIENTS = {
    **dict.fromkeys(("psql", "pgcli", "usql"), "-c --command -f --file -l --list"),
    **dict.fromkeys(("mysql", "mariadb", "mycli", "litecli", "cqlsh"), "-e --execute -f --file"),
    **dict.fromkeys(("mongo", "mongosh"), "--eval -f --file"),
    **dict.fromkeys(("clickhouse-client", "snowsql"), "-q --query --queries-file -f --filename"),
    "sqlcmd": "-Q -i",
    "sqlplus": "",
}
"""For each database client, the options that give it its work."""
_OPERAND_CLIENTS = {
    **dict.fromkeys(("sqlite3", "duckdb"), (1, "-cmd -init -separator -nullvalue")),
    **dict.fromkeys(("redis-cli", "valkey-cli"), (0, "-h -p -s -a -n -u --user --pass")),
}
"""For a client that takes its work as operands: how many others come first, and its options that have a value."""
_CONSOLES = {
    **dict.fromkeys(("manage.py", "django-admin", "django", "flask"), "shell shell_plus dbshell"),
    **dict.fromkeys(("rails", "hanami"), "console c dbconsole db"),
    **dict.fromkeys(("deno", "bun", "lein", "cabal"), "repl"),
    **dict.fromkeys(("poetry", "pipenv", "hatch"), "shell"),
    "php": "-a tinker",
    "cockroach": "sql",
    "clickhouse": "client",
    "heroku": "pg:psql redis:cli",
}
"""The words with which other programs open a console."""


def is_interactive(command: ShellCommand) -> bool:
    program, arguments = command.program, command.arguments
    if command.has_input or "--version" in arguments or "-version" in arguments:
        return False
    if (wrapped := unwrap(program, arguments)) and wrapped.runs_input:
        return True
    if program in _CLIENTS:
        return _options(arguments).isdisjoint(["-V", *_CLIENTS[program].split()])
    if program in _OPERAND_CLIENTS:
        allowed, valued = _OPERAND_CLIENTS[program]
        words = itertools.pairwise(("", *arguments))
        return sum(word[:1] != "-" and before not in valued.split() for before, word in words) <= allowed
    if set(_CONSOLES.get(program, "").split()).intersection(arguments[:2]):
        return _options(arguments).isdisjoint(("-c", "--command", "-e", "--execute", "-q", "--query"))
    if not _INTERPRETER.fullmatch(program):
        return False
    options = list(itertools.takewhile(lambda word: word.startswith("-"), arguments))
    if _STAYS_OPEN.intersection(options) and not program.startswith(("perl", "ruby", "php")):  # there it edits files
        return True
    return len(options) == len(arguments) and _ONE_SHOT.isdisjoint(_options(options))


def _options(arguments: Sequence[str]) -> frozenset[str]:
    """The letters of an attached value, as in -psecret, are no options."""
    return spellings([word[:2] if _WITH_VALUE.match(word) else word for word in arguments])
