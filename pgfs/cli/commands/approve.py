import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("number", metavar="ID", type=int)
@click.option("--deny", is_flag=True, help="Refuse the step instead.")
@json_option
@place_options
def approve(number: int, deny: bool, as_json: bool) -> None:
    """Let a critical step run, or a paused actor continue.

    `pgfs approvals` gives the ID.

    Examples:
        pgfs approve 12
        pgfs approve 12 --deny
    """
    from pgfs.api import policy_checks

    decision = policy_checks.approve(open_workspace(), number, deny=deny)
    if as_json:
        output.json(decision)
    elif decision.kind == "brake":
        output.say(f"{decision.actor} may go on.")
    else:
        output.say(f"{'Refused' if deny else 'Approved'} step {decision.step} of {decision.actor}: {decision.action}")
