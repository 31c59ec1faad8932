import os
import sys

import click

from pgfs.cli import differences, output
from pgfs.cli.options import PathsAfterDashes, json_option, open_workspace, paths_after_dashes, place, place_options
from pgfs.errors import PgfsError


@click.command(cls=PathsAfterDashes)
@click.argument("refs", nargs=-1, metavar="[REF [REF]] [-- PATH...]")
@click.option("--name-status", is_flag=True, help="List each path with A, D or M.")
@click.option("--stat", is_flag=True, help="Count the changed lines of each file.")
@json_option
@place_options
def diff(refs: tuple[str, ...], name_status: bool, stat: bool, as_json: bool) -> None:
    """Show what differs between two trees.

    By default from the latest savepoint to now.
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
    if as_json:
        output.json_array(history.diff(old, new, within))
    elif name_status:
        output.paged(map(differences.name_status, history.diff(old, new, within)))
    elif stat:
        output.paged(differences.statistics(history.patches(old, new, within)))
    elif sys.stdout.isatty():
        output.paged(differences.for_terminal(history.patches(old, new, within)))
    else:
        for patch in history.patches(old, new, within):
            output.write(b"".join(patch.lines()))
