"""Asks before what cannot be undone."""

import sys

import click

from pgfs.cli import output
from pgfs.errors import PgfsError, UsageError


def ask(action: str, question: str, declined: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError(f"{action} needs your consent, and there is no terminal to ask on.", "add --yes")
    click.echo(output.safe(f"{question} [y/N] "), err=True, nl=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise PgfsError(declined, "answer y, or add --yes")
