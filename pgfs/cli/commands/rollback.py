from datetime import UTC, datetime

import click

from pgfs.cli import output, process_output, values
from pgfs.cli.edits import edit_options
from pgfs.cli.effects import note_standing
from pgfs.cli.options import note_warnings, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.cli.place import note_aftermath, note_programs
from pgfs.model.changes import Rollback
from pgfs.model.databases import described
from pgfs.model.versions import spell
from pgfs.util.text import age


@click.command(cls=Command)
@click.argument("ref", type=values.REF, required=False)
@edit_options
@place_options
def rollback(
    ref: str | None, stop_programs: bool, force: bool, dry_run: bool, expect: str | None, as_json: bool
) -> None:
    """Put the whole tree back as it was at REF.

    Use this when you want to discard everyone's changes since some moment. To put back only some paths, use
    `pgfs restore`. To take back only one step or one actor, use `pgfs revert`.

    REF defaults to the latest savepoint. The rollback is atomic and erases nothing: the discarded changes
    stay in history, and `pgfs undo` brings them back.

    Examples:
        pgfs rollback
        pgfs rollback "10m ago" --dry-run
    """
    from pgfs.api.branches import rollbacks

    command = place().command
    done = rollbacks.rollback(
        open_workspace(), ref, stop_programs=stop_programs, force=force, dry_run=dry_run, expect=expect
    )
    version = spell(done.target)
    target = version if done.ref in (version, done.target) else f"{done.ref} ({version})"
    if as_json:
        output.json(done)
    elif done.changes is not None:
        from pgfs.api.reading import overview
        from pgfs.cli.diff_output import print_changes

        print_changes(overview.of(open_workspace(), done.changes, done.before, done.target))
        count = output.count(len(done.changes), "path")
        output.note(f"Rolling back to {target} would change {count}. To apply just this, add: --expect {done.expect}")
    elif done.version is None:
        output.say(f"The tree is at {target} already.")
    else:
        output.say(f"Rolled back to {target}{_summary_text(done)}.")
        output.say(f"To undo that: {command('undo', spell(done.version))}")
    note_warnings(done.warnings)
    note_standing(done.effects, command)
    note_programs(done.programs, dry_run)
    if done.version:
        note_aftermath(done.open_for_writing)
    if done.processes:
        process_output.report(done.processes, as_json)


def _summary_text(done: Rollback) -> str:
    if not (summary := done.summary):
        return ""
    saved = f", saved {age((datetime.now(UTC) - summary.saved_at).total_seconds())} ago" if summary.saved_at else ""
    paths = output.count(summary.paths, "path")
    if not summary.exact:
        paths = f"at least {paths}, in {output.count(done.operations_undone + done.operations_restored, 'operation')}"
    steps = f"{output.count(summary.steps, 'step')}, and " if summary.steps else ""
    return f"{saved}. That took back {steps}the changes to {paths}" + "".join(
        f"; {described(name)}" for name in summary.databases
    )
