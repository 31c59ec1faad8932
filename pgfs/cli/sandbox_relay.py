"""Runs pgfs commands from inside a sandbox.

A sandbox cannot reach the database, so the mount's daemon runs each command outside, as the sandbox's actor.
"""

import os
from typing import TYPE_CHECKING, NoReturn

from pgfs.errors import RefusedError

if TYPE_CHECKING:
    import click

COMMANDS = frozenset({
    "status", "savepoint", "savepoints", "rollback", "restore", "undo", "redo", "fork", "branches", "merge", "steps",
    "revert", "effect", "effects", "log", "diff", "cat", "ls", "blame", "grep", "hash", "mcp", "ps", "stop",
    "completion", "db",
})  # fmt: skip
"""The commands that a sandbox may run. None touches a host file or runs a host program, except by _OPTIONS."""
_OPTIONS = frozenset({"--attach", "--processes", "--mount", "--driver", "--inverse", "--from"})
_DB_COMMANDS = frozenset({"create", "url", "list", "remove", "sql", "diff", "restore"})
"""The others reach a database outside the branch."""


def relay(directory: str, arguments: list[str]) -> int:
    from pgfs.daemon.control import protocol
    from pgfs.daemon.control.client import Conversation

    here = os.readlink(b"/proc/self/cwd").removesuffix(b" (deleted)")
    request = protocol.Relay([os.fsencode(word) for word in arguments], here, os.environb.get(b"TZ"))
    streams = [n if os.path.exists(f"/proc/self/fd/{n}") else os.open(os.devnull, os.O_RDWR) for n in range(3)]
    return Conversation(directory, request, streams).answer(int)


def confined(name: str, command: "click.Command") -> "click.Command":
    import click

    def refusing(words: str) -> click.Command:
        anything = {"allow_extra_args": True, "ignore_unknown_options": True}
        return click.Command(words, anything, lambda: _refuse(f"pgfs {words}"), help="Not allowed in a sandbox.")

    if name not in COMMANDS:
        return refusing(name)
    options = list(command.params)
    if name == "db" and isinstance(command, click.Group):
        options += [option for each in command.commands.values() for option in each.params]
        command.commands.update({each: refusing(f"db {each}") for each in command.commands.keys() - _DB_COMMANDS})
    for option in options:
        if _OPTIONS.intersection(option.opts):
            option.callback = lambda _, given, value: _refuse(given.opts[-1]) if value else value
    return command


def _refuse(what: str) -> NoReturn:
    raise RefusedError(f"{what} is not allowed in a sandbox.", "ask a person to run it outside the sandbox")
