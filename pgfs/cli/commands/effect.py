import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("description")
@click.option("--inverse", metavar="CMD", help="A shell command that undoes it. It will run in this directory.")
@click.option("--step", type=int, metavar="N", help="By default the step that this command is a part of.")
@json_option
@place_options
def effect(description: str, inverse: str | None, step: int | None, as_json: bool) -> None:
    """Note what a step did outside the tree, and how to undo it.

    Examples:
        pgfs effect "started a database" --inverse "docker stop db"
    """
    from pgfs.api.steps import step_journal

    noted = step_journal.add_effect(open_workspace(), description, inverse, step=step)
    if as_json:
        output.json(noted)
    else:
        output.say(f"Noted an effect of step {noted.step}, with {'an' if inverse else 'no'} inverse.")
