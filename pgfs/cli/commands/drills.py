import click

from pgfs.cli import output
from pgfs.cli.options import json_option, limit_option, open_workspace, place_options
from pgfs.cli.parsers import Command
from pgfs.model.backups import Drill


@click.command(cls=Command)
@limit_option
@json_option
@place_options
def drills(limit: int | None, as_json: bool) -> None:
    """List the results of past drills, oldest first.

    Examples:
        pgfs drills -n 5
    """
    from pgfs.api.runs import restore_drills

    found = restore_drills.drills(open_workspace(), limit=limit)
    if as_json:
        output.json(found)
    elif found:
        output.table(map(_row, found), ("ID", "AT", "BRANCH", "REF", "BACKUP", "SECONDS", "COMMAND", "RESULT"))
    elif limit != 0:
        output.note("There have been no drills.")


def _row(d: Drill) -> tuple[object, ...]:
    result = "passed" if d.passed else f"failed: {d.problem}"
    return d.id, output.moment(d.at), d.branch, d.ref, (d.backup or "")[:8], f"{d.seconds:.1f}", d.command, result
