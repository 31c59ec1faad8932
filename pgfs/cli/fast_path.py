"""`pgfs savepoint` and `pgfs rollback`. Their usual forms are parsed here, without click.

Importing click takes longer than these commands do. For their other forms, the click commands call the same
functions below.
"""

import os
from collections.abc import Callable
from datetime import UTC, datetime

from pgfs.cli import output
from pgfs.cli.place import CommandContext, note_aftermath, note_programs
from pgfs.model.changes import Rollback
from pgfs.model.sandboxes import CONFINED
from pgfs.model.savepoints import Savepoint
from pgfs.model.versions import spell
from pgfs.util.text import age

_OPTIONS = {"-C": "directory", "-w": "workspace", "-m": "message"}


def recognise(arguments: list[str]) -> Callable[[], None] | None:
    """The command to run, or None if the arguments are anything but a usual form. Then click parses them."""
    values: dict[str, str] = {}
    words: list[str] = []
    as_json = with_processes = False
    rest = iter(arguments)
    for argument in rest:
        if argument in _OPTIONS and (words or argument != "-m") and (value := next(rest, None)) is not None:
            values[_OPTIONS[argument]] = value
        elif argument == "--json" and words:
            as_json = True
        elif argument == "--processes" and words[:1] == ["savepoint"] and CONFINED not in os.environ:
            with_processes = True
        elif argument.startswith("-"):
            return None
        else:
            words.append(argument)
    message = values.pop("message", None)
    place, given = CommandContext(**values), words[1] if len(words) == 2 else None
    if words[:1] == ["savepoint"] and len(words) <= 2:
        return lambda: savepoint(place.checked(), given, message, with_processes, as_json)
    if words[:1] == ["rollback"] and len(words) <= 2 and message is None:
        return lambda: rollback(place.checked(), given, False, as_json)
    return None


def savepoint(
    place: CommandContext, name: str | None, message: str | None, with_processes: bool, as_json: bool
) -> None:
    from pgfs.api.branches import savepoints
    from pgfs.api.handle import WorkspaceHandle

    with WorkspaceHandle.open(*place) as workspace:
        report_savepoint(savepoints.savepoint(workspace, name, message, processes=with_processes), as_json)


def report_savepoint(saved: Savepoint, as_json: bool) -> None:
    if as_json:
        output.json(saved)
    else:
        output.say(f"Saved {saved.name} at {spell(saved.version)}.")


def rollback(
    place: CommandContext,
    ref: str | None,
    dry_run: bool,
    as_json: bool,
    expect: str | None = None,
    stop_programs: bool = False,
    force: bool = False,
) -> None:
    from pgfs.api.branches import rollbacks
    from pgfs.api.handle import WorkspaceHandle

    with WorkspaceHandle.open(*place) as workspace:
        done = rollbacks.rollback(
            workspace, ref, stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect
        )
    version = spell(done.target)
    target = version if done.ref in (version, done.target) else f"{done.ref} ({version})"
    if as_json:
        output.json(done)
    elif done.changes is not None:
        from pgfs.cli.diff_output import print_changes

        print_changes(done.changes)
        count = output.count(len(done.changes), "path")
        output.note(f"Rolling back to {target} would change {count}. To apply just this, add: --expect {done.expect}")
    elif done.version is None:
        output.say(f"The tree is at {target} already.")
    else:
        output.say(f"Rolled back to {target}{_summary_text(done)}.")
        output.say(f"To undo that: {place.command('undo', spell(done.version))}")
    for warning in done.warnings:
        output.note(f"warning: {warning}")
    if done.effects:
        from pgfs.cli.effects import note_standing

        note_standing(done.effects, place.command)
    note_programs(done.programs, dry_run)
    if done.version:
        note_aftermath(done.open_for_writing)
    if done.processes:
        from pgfs.cli import process_output

        process_output.report(done.processes, as_json)


def _summary_text(done: Rollback) -> str:
    if not (summary := done.summary):
        return ""
    saved = f", saved {age((datetime.now(UTC) - summary.saved_at).total_seconds())} ago" if summary.saved_at else ""
    paths = output.count(summary.paths, "path")
    if not summary.exact:
        paths = f"at least {paths}, in {output.count(done.operations_undone + done.operations_restored, 'operation')}"
    steps = f"{output.count(summary.steps, 'step')}, and " if summary.steps else ""
    return f"{saved}. That took back {steps}the changes to {paths}"
