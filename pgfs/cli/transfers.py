"""Lines that import, export, init and eject share."""

import shlex

from pgfs.cli import output
from pgfs.model.transfers import Move, Omission

_MOST_NAMED = 5


def note_omissions(omissions: list[Omission]) -> None:
    for omission in omissions:
        others = f" and {output.count(omission.count - 1, 'other path')}" * (omission.count > 1)
        output.note(f"Not kept: {omission.what}, at {omission.first_path}{others}.")


def note_left_behind(done: Move, where: str) -> None:
    if done.left_behind:
        named = ", ".join(f"{holder.process} (pid {holder.pid})" for holder in done.left_behind[:_MOST_NAMED])
        output.note(f"Still in {where}: {named}{' and others' * (len(done.left_behind) > _MOST_NAMED)}.")
        output.note(f"Restart such programs, and in a shell run: cd {shlex.quote(done.path)}")
