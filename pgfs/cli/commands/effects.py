import click

from pgfs.cli import output
from pgfs.cli.options import json_option, latest, limit_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@limit_option
@json_option
@place_options
def effects(limit: int | None, as_json: bool) -> None:
    """List what steps did outside the tree, oldest first.

    Examples:
        pgfs effects -n 10
    """
    from pgfs.api.steps import step_journal

    found = latest(step_journal.effects(open_workspace().history()), limit)
    if as_json:
        output.json(found)
    elif found:
        rows = [(e.step, output.moment(e.at), e.actor, e.state, e.description, e.inverse) for e in found]
        output.table(rows, ("STEP", "AT", "ACTOR", "STATE", "WHAT", "INVERSE"))
    elif limit != 0:
        output.note("No step has recorded an effect. To record one, run within a step: pgfs effect TEXT --inverse CMD")
