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
@click.argument("destination", type=values.PATH, metavar="DEST")
@click.argument("path", type=values.PATH, required=False)
@json_option
@place_options
def export(ref: str, destination: str, path: str | None, as_json: bool) -> None:
    """Copy the tree at REF to a directory or a tar archive.

    DEST is a new or empty directory, a new file whose name ends in .tar, .tar.gz, .tgz, .tar.bz2, .tar.xz or
    .tar.zst, or - for an archive on stdout. With PATH, only the contents of that directory are copied.

    Examples:
        pgfs export now ~/copy
        pgfs export before-agent ~/src.tar.zst src
    """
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
