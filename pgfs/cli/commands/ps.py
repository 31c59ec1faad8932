import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@json_option
@place_options
def ps(as_json: bool) -> None:
    """List the processes in this branch's sandbox.

    The PID column has each process's id inside the sandbox, which is the one that `pgfs stop` takes.

    Examples:
        pgfs ps
    """
    from pgfs.api.steps import sandbox_jobs

    found = sandbox_jobs.processes(open_workspace())
    if as_json:
        output.json(found)
    elif found:
        rows = [
            (p.pid or "ended", output.moment(p.started_at), p.actor, p.step, p.service or "-", p.command[:200])
            for p in found
        ]
        output.table(rows, ("PID", "STARTED", "ACTOR", "STEP", "SERVICE", "COMMAND"))
    else:
        output.note("Nothing is running in the sandbox.")
