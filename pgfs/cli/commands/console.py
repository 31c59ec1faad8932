import click

from pgfs import extras
from pgfs.cli import output
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="By default 7437, if it is free. 0 picks one.")
@place_options
def console(port: int | None) -> None:
    """See what happened, and undo it, in a browser.

    It serves on 127.0.0.1 until you stop it, and prints its URL first. Whoever has that URL can
    read and change the workspace as you.

    Examples:
        pgfs console
        pgfs -w work console --port 0
    """
    with extras.needing("console"):
        from pgfs.console.server import serve

    workspace = open_workspace()

    def announce(url: str) -> None:
        output.say(url)
        output.note(f"That is the console of {workspace.branch}. Ctrl-C stops it.")

    serve(workspace, port, announce)
