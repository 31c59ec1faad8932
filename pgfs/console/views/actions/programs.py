"""The running programs that block an action, and the user's choice to stop them or to go ahead."""

from collections.abc import Sequence
from typing import TypedDict

from pgfs.console.state import Link
from pgfs.console.views.actions.action import OutdatedError, Preview
from pgfs.console.visit import Visit
from pgfs.model.programs import Program


class ProgramOptions(TypedDict):
    """As the calls that rewrite a tree take them."""

    stop_programs: bool
    force: bool


def options(visit: Visit) -> ProgramOptions:
    return {"stop_programs": visit.text("programs") == "stop", "force": visit.text("programs") == "force"}


def show(visit: Visit, preview: Preview, programs: list[Program]) -> None:
    """Adds the programs to the preview, which cannot be confirmed while one of them blocks it."""
    preview.programs = programs
    if blocking := [program for program in programs if program.outcome == "blocks"]:
        preview.expect = None
        ways = {"stop": f"Stop {'it' if len(blocking) == 1 else 'them'} first", "force": "Go ahead regardless"}
        ways.pop(visit.text("programs") or "", None)
        preview.choices += [Link(text, visit.here(programs=way, expect=None)) for way, text in ways.items()]


def pids(programs: Sequence[Program]) -> str:
    """For a preview's `expect`."""
    return ",".join(str(program.pid) for program in programs)


def require_seen(programs: Sequence[Program], seen_pids: str) -> None:
    """Refuses to stop or cut off a program that the preview did not name. Services are exempt, since they restart."""
    if any(each.outcome != "restarted" and str(each.pid) not in seen_pids.split(",") for each in programs):
        raise OutdatedError
