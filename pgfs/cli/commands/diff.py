import os
import sys
from collections.abc import Iterable

import click

from pgfs.cli import diff_output, output, values
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import PathsAfterDashes, paths_after_dashes
from pgfs.errors import PgfsError
from pgfs.model.git.patches import Patch


@click.command(cls=PathsAfterDashes)
@click.argument("refs", type=values.REF, nargs=-1, metavar="[REF [REF]] [-- PATH...]")
@click.option("--task", type=values.TASK, metavar="N", help="Show this task's own changes. N may be `last`.")
@click.option(
    "--name-status",
    is_flag=True,
    help="List only the paths, each marked A (added), D (deleted), M (modified) or R (renamed).",
)
@click.option("--stat", is_flag=True, help="Count the changed lines of each file.")
@click.option("--no-renames", is_flag=True, help="Show a rename as a deletion and an addition.")
@click.option(
    "--binary/--no-binary",
    default=None,
    help="Include the content of binary files. Default: yes, except on a terminal.",
)
@click.option("--sandbox", is_flag=True, help="Compare the files that sandboxed commands wrote outside the tree.")
@json_option
@place_options
def diff(
    refs: tuple[str, ...],
    task: str | None,
    name_status: bool,
    stat: bool,
    no_renames: bool,
    binary: bool | None,
    sandbox: bool,
    as_json: bool,
) -> None:
    """Show the differences between two trees.

    With no REF, this compares the latest savepoint with now. With one, it compares REF with now. When written
    to a file or a pipe, the output is a patch that `git apply` accepts.

    Examples:
        pgfs diff --stat
        pgfs diff --task last
        pgfs diff step:42^ step:42 -- src
    """
    if len(refs) > 2:
        raise click.UsageError("At most two refs can be compared; paths go after --.")
    old, new = refs[0] if refs else None, refs[1] if len(refs) > 1 else "now"
    history, within = open_workspace().history(), paths_after_dashes()
    for ref in refs:
        try:
            history.version(ref)
        except PgfsError as error:
            if os.path.lexists(os.path.join(place().directory, ref)):
                error.hint = f"paths go after --, as in {output.command('diff', '--', ref)}"
            raise
    compared, renames = (old, new, within), not no_renames
    if as_json:
        output.json_array(history.diff(*compared, renames=renames, sandbox=sandbox, task=task))
    elif name_status:
        output.paged(map(diff_output.name_status, history.diff(*compared, renames=renames, sandbox=sandbox, task=task)))
    elif stat:
        output.paged(diff_output.statistics(history.patches(*compared, renames=renames, sandbox=sandbox, task=task)))
    else:
        _print(history.patches(*compared, renames=renames, sandbox=sandbox, task=task), binary, sandbox)


def _print(patches: Iterable[Patch], binary: bool | None, is_layer: bool) -> None:
    omissions, on_terminal = diff_output.Omissions(), sys.stdout.isatty()
    patches = omissions.watch(patches, exact_modes=on_terminal)
    if on_terminal:
        output.paged(diff_output.for_terminal(patches, bool(binary)))
    else:
        for patch in patches:
            for line in patch.lines(binary is not False):
                output.write(line)
    if is_layer:
        output.note(
            "The patch lacks the old content of the host's files, and their deletions. --name-status lists all."
        )
    else:
        omissions.report()
