"""Prints what `mount` and `unmount` did."""

from pgfs.cli import output
from pgfs.model.mounts import Mounting, MountOutcome
from pgfs.model.versions import spell

_VERBS = {"mounted": "Mounted", "running": "Already mounted:", "unmounted": "Unmounted"}


def show(outcomes: list[MountOutcome], as_json: bool, nothing: str) -> int:
    """Returns the exit status."""
    if as_json:
        output.json(outcomes)
    elif not outcomes:
        output.say(nothing)
    for outcome in outcomes:
        if outcome.state == "failed":
            output.flush()
            output.failure(f"{outcome.path}: {outcome.cause}", outcome.hint or "pgfs doctor")
        elif not as_json:
            output.say(f"{_VERBS[outcome.state]} {described(outcome)}.")
        for warning in outcome.warnings:
            output.note(f"warning: {warning}")
        if outcome.spooled_operations:
            note_spooled(outcome.spooled_operations)
    return int(any(outcome.state == "failed" for outcome in outcomes))


def described(mount: MountOutcome | Mounting) -> str:
    past = f" as of {spell(mount.version)}" if mount.version else ""
    return f"{mount.workspace}/{mount.branch}{past} at {mount.path}{', read-only' * mount.read_only}"


def note_spooled(operations: int) -> None:
    output.note(
        f"The spool keeps {output.count(operations, 'operation')} until the next command that reaches the database."
    )
