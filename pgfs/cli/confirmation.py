"""Asks the user to confirm an action that cannot be undone."""

import sys
from typing import TextIO

from pgfs.cli import output
from pgfs.errors import PgfsError, UsageError


def terminal() -> TextIO | None:
    return sys.stdin if sys.stdin and sys.stdin.isatty() else None


def ask(action: str, question: str, declined: str, keyboard: TextIO | None = None) -> None:
    if not (keyboard := keyboard or terminal()):
        raise UsageError(f"{action} needs your consent, and there is no terminal to ask on.", "add --yes")
    confirm(keyboard, question, PgfsError(declined, "answer y, or add --yes"))


def confirm(keyboard: TextIO, question: str, refusal: PgfsError) -> None:
    output.to_stderr(f"{output.safe(question)} [y/N] ")
    if keyboard.readline().strip().lower() not in ("y", "yes"):
        raise refusal
