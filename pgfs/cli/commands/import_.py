import sys

import click

from pgfs.cli import edits, output, transfers, values
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command
from pgfs.cli.place import note_aftermath, note_programs
from pgfs.errors import UsageError
from pgfs.model.edits import taking_back
from pgfs.model.transfers import amount
from pgfs.model.versions import spell


@click.command("import", cls=Command)
@click.argument("source", type=values.PATH, metavar="SRC")
@click.argument("path", type=values.PATH, required=False)
@edits.program_options
@click.option("--dry-run", is_flag=True, help="List what would change, and store nothing.")
@json_option
@place_options
def import_(source: str, path: str | None, stop_programs: bool, force: bool, dry_run: bool, as_json: bool) -> None:
    """Copy a directory or a tar archive into the tree.

    The contents of SRC are copied into the tree's root, or into the directory PATH, and replace files of the
    same name. The import is one change, which `pgfs undo` takes back. A SRC of - reads an archive from stdin.
    An archive may be compressed with gzip, bzip2, xz or zstd.

    Examples:
        pgfs import ~/project
        pgfs import library.tar.gz vendor/library
    """
    from pgfs.api.reading import overview
    from pgfs.api.transfer import import_export
    from pgfs.cli.diff_output import print_changes

    if source == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("There is nothing to import.", "name a directory or an archive, or pipe an archive to -")
    given = sys.stdin.buffer if source == "-" else place().path(source, "SRC")
    with transfers.bulk_work() as show:
        done = import_export.import_(
            open_workspace(), given, path, stop_programs=stop_programs, force=force, dry_run=dry_run, progress=show
        )
    if as_json:
        output.json(done)
        return
    read, changes = amount(done.entries, done.bytes), output.count(len(done.edit.changes), "path")
    if dry_run:
        print_changes(overview.of_edit(open_workspace(), done.edit))
        output.note(f"Importing {read} would change {changes}.")
    elif done.edit.version:
        undo = place().command(*taking_back(done.edit))
        output.say(f"Imported {read} as {spell(done.edit.version)}, which changed {changes}. To take that back: {undo}")
    else:
        output.say(f"Nothing changed: the tree has these {read} already.")
    transfers.note_omissions(done.omissions)
    note_programs(done.edit.programs, dry_run)
    if done.edit.version:
        note_aftermath(done.edit.open_for_writing)
