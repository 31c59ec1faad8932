import shlex
import sys

import click

from pgfs.cli import output, transfers, values
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.errors import UsageError
from pgfs.model.transfers import amount
from pgfs.model.versions import spell


@click.command(cls=Command)
@click.argument("ref", type=values.REF)
@click.argument("destination", type=values.PATH, metavar="[DEST]", required=False)
@click.argument("path", type=values.PATH, required=False)
@click.option("--git-branch", metavar="NAME", help="Make this branch in the git repository that you are in.")
@click.option("-m", "--message", help="With --git-branch, the message of the commit for what was not committed.")
@json_option
@place_options
def export(
    ref: str, destination: str | None, path: str | None, git_branch: str | None, message: str | None, as_json: bool
) -> None:
    """Copy a tree to a directory, a tar archive or a git branch.

    REF names the tree. DEST is a new or empty directory, a new file whose name ends in .tar, .tar.gz, .tgz, .tar.bz2,
    .tar.xz or .tar.zst, or - for an archive on stdout. With PATH, only the contents of that directory are copied.

    With --git-branch there is no DEST. The branch gets the commits of REF, and one more for what REF has not committed.
    Your files and your index stay as they are.

    Examples:
        pgfs export now ~/copy
        pgfs export before-agent ~/src.tar.zst src
        pgfs export try-2 --git-branch fix-price -m 'Fix the price'
    """
    if (destination is None) == (git_branch is None) or (message is not None and git_branch is None):
        raise UsageError(
            "An export goes either to a DEST or to a git branch.", "give DEST, or --git-branch NAME [-m TEXT]"
        )
    if destination is None:
        _to_git_branch(ref, git_branch or "", message, as_json)
        return

    from pgfs.api.transfer import import_export

    is_piped = destination == "-"
    if is_piped and (as_json or sys.stdout.isatty()):
        raise UsageError(
            "An archive cannot be written to a terminal, or to stdout together with --json.",
            "give a DEST such as tree.tar",
        )
    given = sys.stdout.buffer if is_piped else place().path(destination, "DEST")
    try:
        with transfers.bulk_work() as show:
            done = import_export.export(open_workspace().history(), ref, given, path, progress=show)
    except BrokenPipeError:
        raise output.ClosedPipe from None
    if as_json:
        output.json(done)
        return
    if not is_piped:
        output.say(f"Exported {amount(done.entries, done.bytes)} of {spell(done.version)} to {destination}.")
    transfers.note_omissions(done.omissions)
    for warning in done.warnings:
        output.note(f"warning: {warning}")


def _to_git_branch(ref: str, name: str, message: str | None, as_json: bool) -> None:
    from pgfs.api.transfer import git_export

    made = git_export.export_git_branch(open_workspace(), ref, name, message=message)
    if as_json:
        output.json(made)
        return
    last = "and one for what it had not committed" if made.has_new_commit else "which had nothing uncommitted"
    output.say(f"Made the git branch {name} at {made.commit[:10]}, from the commits of {ref}, {last}.")
    output.say(f"To publish it: git push -u origin {shlex.quote(name)}")
    for warning in made.warnings:
        output.note(f"warning: {warning}")
