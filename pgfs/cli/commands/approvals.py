import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@json_option
@place_options
def approvals(as_json: bool) -> None:
    """List what is waiting for your approval.

    That is each step that the policy rates as critical, and each actor that was paused for deleting many
    files.

    Examples:
        pgfs approvals
    """
    from pgfs.api import policy_checks

    found = policy_checks.approvals(open_workspace())
    if as_json:
        output.json(found)
    elif found:
        rows = [(d.id, d.branch, d.actor, d.step, output.moment(d.expires_at), d.reason, d.action) for d in found]
        output.table(rows, ("ID", "BRANCH", "ACTOR", "STEP", "UNTIL", "WHY", "WHAT"))
        output.note(f"To approve one: {place().command('approve', found[0].id)}")
    else:
        output.note("Nothing is waiting for approval.")
