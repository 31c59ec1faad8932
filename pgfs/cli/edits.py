"""The options and the output that are shared by merge, restore, revert, replay, undo and redo."""

import gc
import re
import shlex
from collections.abc import Callable
from typing import get_args

import click

from pgfs.cli import effects, output
from pgfs.cli.options import F, json_option, note_warnings, open_workspace, place
from pgfs.cli.place import note_aftermath, note_programs
from pgfs.errors import PgfsError, UsageError
from pgfs.model.changes import Edit, Effect
from pgfs.model.edits import EditError, Inverses, Side, name_of_reversed, taking_back
from pgfs.model.versions import spell

_LISTED_CHANGES = 40
_LISTED_IGNORED = 20
_EXPECT = "Apply only if nothing has changed since the --dry-run that printed VERSIONS."


late_option = click.option(
    "--include-late", is_flag=True, help="Also take back what the step's background processes wrote after it had ended."
)


def program_options(command: F) -> F:
    command = click.option(
        "--force",
        is_flag=True,
        help="Go ahead even if a running program has a database open, or a file locked, that would change.",
    )(command)
    text = "First stop the programs that have a database open, or a file locked, that would change."
    return click.option("--stop-programs", is_flag=True, help=text)(command)


def edit_options(command: F) -> F:
    command = json_option(command)
    command = click.option("--expect", metavar="VERSIONS", help=_EXPECT)(command)
    command = click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")(command)
    return program_options(command)


def side_options(command: F) -> F:
    command = click.option(
        "--theirs",
        is_flag=True,
        help="Resolve each conflict by taking the incoming change, or in a revert or an undo, what was there before.",
    )(command)
    return click.option("--ours", is_flag=True, help="Resolve each conflict by keeping what this tree has now.")(
        command
    )


def inverse_options(command: F) -> F:
    command = click.option("-y", "--yes", is_flag=True, help="Do not ask before running the steps' inverses.")(command)
    text = (
        "What to do with the commands that undo the steps' effects outside the tree: run them (the default),"
        " retry those that failed before as well, or skip them all."
    )
    return click.option("--inverses", type=click.Choice(get_args(Inverses)), default="run", help=text)(command)


def showing(yes: bool) -> Callable[[list[Effect]], None]:
    def show(inverses: list[Effect]) -> None:
        from pgfs.api import identity

        if identity.is_stand_in():  # inverses must be children of the user's command, and have its terminal
            raise output.NeedsOwnProcess
        (effects.show_inverses if yes else effects.confirm_inverses)(inverses)

    return show


def preferred(ours: bool, theirs: bool) -> Side | None:
    if ours and theirs:
        raise UsageError("Only one side can win.", "give either --ours or --theirs")
    return "ours" if ours else "theirs" if theirs else None


def perform(work: Callable[[], Edit], dry_run: bool, as_json: bool, summary: Callable[[Edit], str], idle: str) -> Edit:
    """Runs an edit and prints its result. `summary` says what was done, and `idle` is printed if nothing changed."""
    from pgfs.api.reading import overview
    from pgfs.cli.diff_output import print_changes, print_conflicts

    gc.set_threshold(2_000_000)  # a draft has many objects and few cycles, and scans would add a tenth to the time
    try:
        edit = work()
    except EditError as error:
        if as_json:
            output.json(error.edit)
        else:
            print_conflicts(error.edit.conflicts)
        output.flush()
        raise
    count = output.count(len(edit.changes), "path")
    if as_json:
        output.json(edit)
    elif dry_run:
        print_changes(overview.of_edit(open_workspace(), edit))
        output.note(f"The {edit.kind} would change {count}. To apply just this, add: --expect {edit.expect}")
    elif edit.version:
        rest = place().command("diff", "--name-status", spell(edit.before), spell(edit.version))
        print_changes(overview.of_edit(open_workspace(), edit), _LISTED_CHANGES, rest)
        back = place().command(*taking_back(edit))
        output.say(f"{summary(edit)}, which changed {count}. To take that back: {back}")
    else:
        output.say(idle)
    _note_omissions(edit)
    inverted = [effect for effect in reversed(edit.effects) if effect.inverse and effect.state != "undone"]
    if dry_run and inverted:
        effects.show_inverses(inverted, "It would first run")
    effects.note_standing([e for e in edit.effects if not (dry_run and e.inverse)], place().command)
    note_programs(edit.programs, dry_run)
    if edit.version:
        note_aftermath(edit.open_for_writing)
    return edit


def perform_reversal(work: Callable[[], Edit], dry_run: bool, as_json: bool, idle: str) -> None:
    """Runs an undo or a redo. The commands that its hints suggest get this command's -C, -w and --dsn."""

    def summary(edit: Edit) -> str:
        return (
            f"{'Undid' if edit.kind == 'undo' else 'Redid'} {name_of_reversed(edit.reversed_kind, edit.reversed_step)}"
        )

    try:
        perform(work, dry_run, as_json, summary, idle)
    except PgfsError as error:
        error.hint = re.sub(r"pgfs (undo|redo)\b", lambda match: place().command(match[1]), error.hint)
        raise


def _note_omissions(edit: Edit) -> None:
    for change in edit.changes if edit.kind == "merge" else ():
        if change.change == "deleted" and change.path.endswith("/.git/HEAD"):
            output.note(
                f"warning: the other side deleted {change.path[1:].removesuffix('/HEAD')}, so the merge does too."
            )
    if edit.ignored:
        output.note(f"Skipped {output.count(len(edit.ignored), 'git-ignored path')}; --include-ignored takes them too:")
        for path in edit.ignored[:_LISTED_IGNORED]:
            output.note(f"  {path.lstrip('/')}")
        if len(edit.ignored) > _LISTED_IGNORED:
            output.note("  ... --json lists them all")
    note_warnings(edit.warnings)
    for path in edit.repositories_left if edit.steps or edit.kind == "revert" else ():
        why = "a replay never changes it" if edit.kind == "replay" else "it is excluded, or others have worked in it"
        output.note(f"The history in {path.lstrip('/')} was left alone: {why}.")
    for path in () if edit.steps or edit.kind == "revert" else edit.repositories_left:
        project, has_work_tree, within = path.partition("/.git")
        if within or not has_work_tree:
            output.note(f"{path.lstrip('/')} could not be merged, so it was left alone.")
            continue
        project, branch = project.lstrip("/"), f"refs/heads/merged-{spell(edit.source or '')}"
        other = f"{'../' * path.count('/', 1)}.pgfs/at/{spell(edit.source or '')}/{project}".rstrip("/")
        fetch = shlex.join(["git", *(("-C", project) if project else ()), "fetch", other, f"HEAD:{branch}"])
        output.note(
            f"{path.lstrip('/')} could not be merged, so it was left alone. "
            f"To fetch the other side's commits as a branch, run at the mount's root: {fetch}"
        )
