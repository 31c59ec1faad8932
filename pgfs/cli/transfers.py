"""Helpers for the commands that read or copy whole trees, such as init, import, export and backup."""

import gc
import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import IO

from pgfs.cli import output
from pgfs.cli.options import place
from pgfs.errors import UsageError
from pgfs.model.progress import Show
from pgfs.model.transfers import Move, Omission
from pgfs.util.text import listed

_MOST_NAMED = 5


def bulk_work() -> AbstractContextManager[Show]:
    """Shows progress, and slows Python's cycle collector, whose scans of a listing would add a tenth to the time."""
    gc.set_threshold(200_000, 50, 100)
    return output.progress()


def note_omissions(omissions: list[Omission]) -> None:
    for omission in omissions:
        others = f" and {output.count(omission.count - 1, 'other path')}" * (omission.count > 1)
        output.note(f"Not kept: {omission.what}, at {omission.first_path}{others}.")


def note_left_behind(done: Move, where: str) -> None:
    for warning in done.warnings:
        output.note(f"warning: {warning}")
    if done.left_behind:
        names = [f"{holder.process} (pid {holder.pid})" for holder in done.left_behind]
        output.note(f"Still in {where}: {listed(names, _MOST_NAMED)}.")
        output.note(f"Restart such programs, and in a shell run: cd {shlex.quote(done.path)}")


def backup_sources(names: Sequence[str]) -> list[str | IO[bytes]]:
    if names.count("-") > 1:
        raise UsageError("Only one backup can come from stdin.", "name the others as files")
    return [sys.stdin.buffer if name == "-" else place().path(name, "The name of a backup") for name in names]
