import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("description")
@click.option(
    "--inverse", metavar="CMD", help="A shell command that undoes the effect. It will run in the current directory."
)
@click.option(
    "--step", type=int, metavar="N", help="The step that had the effect. Default: the step that this command runs in."
)
@json_option
@place_options
def effect(description: str, inverse: str | None, step: int | None, as_json: bool) -> None:
    """Record something that a step did outside the tree.

    Going back changes only files, so it cannot undo a push or stop a container. pgfs lists recorded effects
    when you take their step back. With --inverse, `pgfs revert` and `pgfs undo` also run a command that
    undoes the effect.

    Examples:
        pgfs effect "started a database" --inverse "docker stop db"
    """
    from pgfs.api.steps import step_journal

    noted = step_journal.add_effect(open_workspace(), description, inverse, step=step)
    if as_json:
        output.json(noted)
    else:
        output.say(f"Recorded an effect of step {noted.step}, with {'an' if inverse else 'no'} inverse.")
