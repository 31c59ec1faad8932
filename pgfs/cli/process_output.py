"""Prints what a rollback or a fork did to a sandbox's processes."""

from pgfs.cli import output
from pgfs.errors import PgfsError
from pgfs.model.sandboxes import Aftermath, Process

_SHOWN, _COMMAND_CHARACTERS = 20, 100


def named(process: Process) -> str:
    command = process.command[:_COMMAND_CHARACTERS] + "…" * (len(process.command) > _COMMAND_CHARACTERS)
    return f"{command} (pid {process.pid})" if process.pid else command


def report(aftermath: Aftermath | None, as_json: bool) -> None:
    """Raises if a process could not be restored or restarted."""
    if not aftermath:
        return
    for verb, found in (
        ("Stopped", aftermath.stopped),
        ("Restored", aftermath.restored),
        ("Restarted", aftermath.restarted),
    ):
        for process in () if as_json else found[:_SHOWN]:
            output.say(f"{verb} {named(process)}.")
        if len(found) > _SHOWN and not as_json:
            output.say(f"{verb} {len(found) - _SHOWN:,} more.")
    for note in (*aftermath.notes, *aftermath.problems[:-1]):
        output.note(note)
    if aftermath.problems:
        output.flush()
        raise PgfsError(aftermath.problems[-1], "all files are in place; pgfs ps lists the processes that are running")
