import click

from pgfs import extras
from pgfs.cli import output
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to listen on; 0 picks a free one. Default: 7437, if it is free.",
)
@place_options
def console(port: int | None) -> None:
    """Browse history and undo changes in a web browser.

    The console prints its URL, and serves on 127.0.0.1 until you stop it. Anyone who has that URL can read
    and change the workspace as you.

    Examples:
        pgfs console
        pgfs -w work console --port 0
    """
    with extras.needing("console"):
        from pgfs.console.server import serve

    workspace = open_workspace()

    def announce(url: str) -> None:
        output.say(url)
        output.note(f"This URL opens the console of {workspace.branch}. Ctrl-C stops it.")

    serve(workspace, port, announce)
