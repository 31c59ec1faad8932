import click

from pgfs.cli import output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("ref", type=values.REF)
@click.argument("path", type=values.FORMER_PATH)
@place_options
def cat(ref: str, path: str) -> None:
    """Print a file as it was at REF.

    For a symlink, it prints the target.

    Examples:
        pgfs cat 14:03 README.md
    """
    for piece in open_workspace().history().cat(ref, path):
        output.write(piece)
