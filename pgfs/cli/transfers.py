"""What the commands that move whole trees share."""

import gc
import shlex
from contextlib import AbstractContextManager

from pgfs.cli import output
from pgfs.model.progress import Show
from pgfs.model.text import listed
from pgfs.model.transfers import Move, Omission

_MOST_NAMED = 5


def bulk_work() -> AbstractContextManager[Show]:
    """Searching a tree's listing for cycles, which it lacks, would add a tenth to the time."""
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
