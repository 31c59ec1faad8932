import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@json_option
@place_options
def ps(as_json: bool) -> None:
    """List this branch's services and sandboxed processes.

    The PID column has the id that `pgfs stop` takes. For a sandboxed process, that is its id inside the sandbox.

    Examples:
        pgfs ps
    """
    from pgfs.api.steps import sandbox_jobs

    found = sandbox_jobs.processes(open_workspace())
    if as_json:
        output.json(found)
    elif found:
        rows = [
            (
                p.pid or "ended", output.moment(p.started_at), p.actor, p.step or "-", p.service or "-",
                "yes" if p.sandboxed else "no", ",".join(map(str, p.ports.values())) or "-", p.command[:200],
            )
            for p in found
        ]  # fmt: skip
        output.table(rows, ("PID", "STARTED", "ACTOR", "STEP", "SERVICE", "SANDBOX", "PORT", "COMMAND"))
    else:
        output.note("Nothing is running in the sandbox, or as a service.")
