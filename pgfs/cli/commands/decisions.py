import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, limit_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.steps import Decision
from pgfs.util.text import shortened


@click.command(cls=Command)
@click.option("--actor", type=values.ACTOR, metavar="NAME", help="Only decisions about this actor.")
@limit_option
@json_option
@place_options
def decisions(actor: str | None, limit: int | None, as_json: bool) -> None:
    """List what the policy allowed and refused, oldest first.

    Examples:
        pgfs decisions --actor bot -n 20
    """
    from pgfs.api import policy_checks

    found = policy_checks.decisions(open_workspace(), actor=actor, limit=limit)
    if as_json:
        output.json(found)
    elif found:
        output.table(map(_row, found), ("ID", "AT", "ACTOR", "STEP", "KIND", "RISK", "VERDICT", "WHAT", "WHY"))
    else:
        output.note("There are no such decisions.")


def _row(d: Decision) -> tuple[object, ...]:
    verdict = f"{d.verdict} by {d.decided_by}" if d.decided_by else d.verdict
    return d.id, output.moment(d.at), d.actor, d.step, d.kind, d.risk, verdict, shortened(d.action), d.reason
