import click

from pgfs.cli import output, values
from pgfs.cli.options import open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("savepoint", type=values.SAVEPOINT)
@click.argument("name")
@place_options
def attachment(savepoint: str, name: str) -> None:
    """Print a file that was attached to a savepoint.

    `pgfs savepoints` lists the names of the attachments.

    Examples:
        pgfs attachment save-1 transcript.jsonl > transcript.jsonl
    """
    from pgfs.api.branches import savepoint_data

    output.write(savepoint_data.attachment(open_workspace().history(), savepoint, name))
