import shlex

import click

from pgfs.cli import database_output, output, step_output, values
from pgfs.cli.options import exit_on_signals, json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import RefusedError
from pgfs.model.steps import Review

_LISTED_CHANGES = 100
_OUTPUT_LINES = 15


@click.command(cls=Command)
@click.argument("ref", type=values.BRANCH, metavar="BRANCH")
@click.option(
    "--include-ignored", is_flag=True, help="Also review the paths that git ignores, for a merge with the same option."
)
@json_option
@place_options
def review(ref: str, include_ignored: bool, as_json: bool) -> None:
    """Check a branch before merging it into this one.

    The review shows what the merge would change, which changes lie outside their actor's scope in the policy,
    how risky the branch's steps were, and which of them read a secret file such as .env. It also runs the
    policy's checks on the merged tree. If the branch does not pass, the exit status is 3.

    Examples:
        pgfs review try-1
    """
    from pgfs.api.runs import branch_review

    exit_on_signals()
    workspace = open_workspace()
    with output.progress() as progress:
        found = branch_review.review(workspace, ref, include_ignored=include_ignored, progress=progress)
    if as_json:
        output.json(found)
    else:
        _describe(found)
    output.flush()
    if not found.passed:
        hint = "fix that on the branch, and review again"
        if found.conflicts:
            merge = shlex.join(["pgfs", "-w", f"{workspace.branch.workspace}/{ref}", "merge", found.into])
            hint = f"settle the conflicts on the branch, and review again: {merge} --ours (or --theirs)"
        raise RefusedError(f"{ref} did not pass: {'; '.join(found.reasons)}.", hint)
    if not as_json:
        merge = place().command("merge", ref, *["--include-ignored"] * include_ignored)
        verdict = "has passed" if found.checks else "has no conflicts and nothing out of scope, but no check ran"
        output.say(f"{ref} {verdict}. To merge it: {merge}")


def _describe(found: Review) -> None:
    from pgfs.api.reading import overview
    from pgfs.cli.diff_output import print_changes, print_conflicts

    _heading(f"Changes: {output.count(len(found.changes), 'path')}")
    print_changes(overview.of_review(open_workspace().history(), found), _LISTED_CHANGES)
    database_output.print_summaries(found.databases, ", which a merge leaves alone")
    if found.conflicts:
        _heading("Conflicts")
        print_conflicts(found.conflicts)
    _heading(f"Out of scope: {output.count(len(found.out_of_scope), 'path') if found.out_of_scope else 'nothing'}")
    output.table((t.path[1:], t.actor or "?", t.reason) for t in found.out_of_scope[:_LISTED_CHANGES])
    _heading(f"Risk: {found.risk}")
    output.table(map(step_output.row, found.risky_steps))
    if found.secret_reads:
        _heading(f"Secret files read: {output.count(len({read.path for read in found.secret_reads}), 'file')}")
        output.table((f"step {r.step}", r.actor or "?", r.path[1:]) for r in found.secret_reads[:_LISTED_CHANGES])
        if len(found.secret_reads) > _LISTED_CHANGES:
            output.say(f"and {len(found.secret_reads) - _LISTED_CHANGES:,} more, which --json lists")
    if found.effects:
        _heading("Effects outside the tree")
        output.table((f"step {e.step}", e.description, e.inverse or "no inverse") for e in found.effects)
    _heading("Checks" if found.checks else "Checks: not run" if found.conflicts else "Checks: the policy has none")
    for check in found.checks:
        failure = "ran out of time" if check.exit_status is None else f"exited with {check.exit_status}"
        output.say(f"{check.name}: {'passed' if check.passed else failure} ({check.seconds:.1f} s)")
        for line in [] if check.passed else check.output.splitlines()[-_OUTPUT_LINES:]:
            output.say(f"    {line}")


def _heading(text: str) -> None:
    output.line(output.styled(text, bold=True))
