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
    """Print a hash that is equal for equal trees.

    It covers the whole tree at REF, or only PATH: names, kinds, content, modes and extended
    attributes. Times, owners and the way that the files were written do not count.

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
