import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, place, place_options
from pgfs.cli.parsers import Group


@click.group(cls=Group)
@place_options
def key() -> None:
    """Make a key for encrypted workspaces.

    Examples:
        pgfs key create ~/work.key
    """


@key.command()
@click.argument("file", type=values.FILE)
@json_option
@place_options
def create(file: str, as_json: bool) -> None:
    """Write a new key to FILE, which must not exist.

    To create an encrypted workspace with the key, give `--encrypt --key-file FILE` to `pgfs init` or `pgfs
    mount`.

    Examples:
        pgfs key create ~/work.key
    """
    from pgfs.api.mounts import encryption_keys

    path = encryption_keys.create_key(place().path(file, "FILE"))
    if as_json:
        output.json({"file": path})
    else:
        output.say(f"Wrote a new key to {path}.")
    output.note("Keep a copy somewhere else. If the key is lost, so is all content that was encrypted with it.")
