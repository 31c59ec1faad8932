import click

from pgfs.cli import output
from pgfs.cli.options import open_workspace, place_options


@click.command()
@click.argument("ref")
@click.argument("path")
@place_options
def cat(ref: str, path: str) -> None:
    """Print a file as it was at REF.

    For a symlink, it prints the target.
    """
    for piece in open_workspace().history().cat(ref, path):
        output.write(piece)
