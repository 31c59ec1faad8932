import os
import sys
from itertools import chain

import click

from pgfs.cli import diff_output, output, values
from pgfs.cli.options import filter_options, json_option, open_workspace, place, place_options
from pgfs.cli.parsers import PathsAfterDashes, paths_after_dashes
from pgfs.errors import PgfsError
from pgfs.model.overview import Overview


@click.command(cls=PathsAfterDashes)
@click.argument("refs", type=values.REF, nargs=-1, metavar="[REF [REF]] [-- PATH...]")
@click.option("--task", type=values.TASK, metavar="N", help="Show this task's own changes. N may be `last`.")
@click.option("--step", type=click.IntRange(1, 10**18), metavar="N", help="Show this step's own changes.")
@click.option(
    "--name-status",
    is_flag=True,
    help="List only the paths, each marked A (added), D (deleted), M (modified) or R (renamed).",
)
@click.option("--stat", is_flag=True, help="Count the changed lines of each file.")
@click.option("--no-renames", is_flag=True, help="Show a rename as a deletion and an addition.")
@click.option(
    "--binary/--no-binary",
    help="Write a whole patch for `git apply`, with binary and generated files. Default: no.",
)
@click.option("--expand", is_flag=True, help="Show each generated file, after the sources.")
@filter_options
@click.option("--sandbox", is_flag=True, help="Compare the files that sandboxed commands wrote outside the tree.")
@json_option
@place_options
def diff(
    refs: tuple[str, ...],
    task: str | None,
    step: int | None,
    name_status: bool,
    stat: bool,
    no_renames: bool,
    binary: bool,
    expand: bool,
    exclude: tuple[str, ...],
    ignored: bool,
    sandbox: bool,
    as_json: bool,
) -> None:
    """Show the differences between two trees.

    With no REF, this compares the latest savepoint with now. With one, it compares REF with now. Sources come
    first. Generated files, such as those that git ignores, get one line for each directory. When written to a file
    or a pipe, the output is a patch that `git apply` accepts; with --binary it has every file.

    Examples:
        pgfs diff --stat
        pgfs diff --task last
        pgfs diff step:42^ step:42 -- src
    """
    from pgfs.api.reading import comparison, overview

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
    chosen = history.path_filter(within, exclude, ignored)
    compared = history.compare(old, new, chosen.given, not no_renames, sandbox, task, step)
    if as_json or name_status:
        listed = chosen.of_comparison(compared, history.connection.call(compared.differences()))
        return output.json_array(listed) if as_json else output.paged(map(diff_output.name_status, listed))
    changes = comparison.filtered(history, compared, chosen)
    shown, found = changes.differences, Overview()
    if not (binary or sandbox):
        found = overview.of(history, changes.differences, changes.old, changes.new, compared.within)
        shown = found.first(shown) if expand else found.shown
        found = Overview(repositories=found.repositories) if expand else found
    folded = diff_output.folded_lines(found, "--expand shows them", None)
    if stat:
        return output.paged(chain(diff_output.statistics(changes.patches(shown)), folded))
    omissions, on_terminal = diff_output.Omissions(), sys.stdout.isatty()
    patches = omissions.watch(changes.patches(shown), exact_modes=on_terminal)
    if on_terminal:
        output.paged(chain(diff_output.for_terminal(patches, binary), folded))
    else:
        for patch in patches:
            for line in patch.lines(binary):
                output.write(line)
        output.paged(folded)
        if not binary:
            omissions.report_unasked(found)
    if sandbox:
        output.note(
            "The patch lacks the old content of the host's files, and their deletions. --name-status lists all."
        )
    else:
        omissions.report()
    return None
