import click

from pgfs.cli import output, transfers, values
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("ref", type=values.REF, default="now")
@click.argument("path", type=values.PATH, required=False)
@json_option
@place_options
def hash(ref: str, path: str | None, as_json: bool) -> None:
    """Print a hash of a tree, to compare it with another.

    The hash covers the tree at REF, by default now, or only PATH in it. It depends on names, file types,
    content, modes and extended attributes. It does not depend on times, owners, or how the files were
    written.

    Examples:
        pgfs hash
        pgfs hash try-1 src
    """
    from pgfs.api.reading import hashes

    with transfers.bulk_work() as show:
        found = hashes.tree_hash(open_workspace().history(), ref, path, progress=show)
    if as_json:
        output.json(found)
    else:
        output.say(found.hash)
