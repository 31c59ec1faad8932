"""Prints steps' effects outside the tree, and asks before running their inverses."""

import sys
from collections.abc import Callable

from pgfs.cli import confirmation, output
from pgfs.errors import PgfsError
from pgfs.model.changes import Effect


def note_standing(effects: list[Effect], command: Callable[..., str]) -> None:
    if standing := [effect for effect in effects if effect.state != "undone"]:
        output.note("This does not undo what was done outside the tree:")
    for effect in standing:
        revert = command("revert", "--step", effect.step)
        way = f"its inverse runs on {effect.branch} with: {revert}" if effect.inverse else "no inverse"
        output.note(f"  step {effect.step}: {effect.description} ({way})")


def show_inverses(effects: list[Effect], verb: str = "Running") -> None:
    output.note(f"{verb} {output.count(len(effects), 'inverse')}, the latest first:")
    for effect in effects:
        output.note(f"  step {effect.step}: {effect.description}")
        output.note(f"    {effect.directory}$ {effect.inverse}")


def confirm_inverses(effects: list[Effect]) -> None:
    """Asks only on a terminal. A script that takes a step back is assumed to want its inverses run."""
    if (keyboard := confirmation.terminal()) and sys.stderr.isatty():
        show_inverses(effects, "This would run")
        refusal = PgfsError("Nothing was changed.", "answer y, or add --yes or --inverses skip")
        confirmation.confirm(keyboard, "Go on?", refusal)
    else:
        show_inverses(effects)
