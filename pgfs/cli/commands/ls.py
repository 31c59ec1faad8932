import stat

import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.history import Entry


@click.command(cls=Command)
@click.argument("ref", type=values.REF)
@click.argument("path", type=values.FORMER_PATH, default=".")
@click.option("-l", "--long", is_flag=True, help="Also show modes, sizes and times.")
@json_option
@place_options
def ls(ref: str, path: str, long: bool, as_json: bool) -> None:
    """List a directory as it was at REF.

    Examples:
        pgfs ls -l before-agent src
    """
    entries = open_workspace().history().ls(ref, path)
    if as_json:
        output.json(entries)
    elif long:
        width = max((len(str(entry.size)) for entry in entries), default=0)
        output.table((_mode(e), f"{e.size:{width}}", output.moment(e.mtime), _described(e)) for e in entries)
    else:
        for entry in entries:
            output.say(entry.name)


def _mode(entry: Entry) -> str:
    letter = {"file": "-", "symlink": "l", "fifo": "p"}.get(entry.kind, entry.kind[0])
    return letter + stat.filemode(entry.mode)[1:]


def _described(entry: Entry) -> str:
    return f"{entry.name} -> {entry.target}" if entry.target else entry.name
