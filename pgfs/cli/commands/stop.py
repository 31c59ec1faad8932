import click

from pgfs.cli import output, process_output
from pgfs.cli.options import json_option, open_workspace, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@click.argument("pids", metavar="[PID...]", nargs=-1, type=int)
@click.option("--service", "services", metavar="N", multiple=True, type=int, help="Kill all processes of service N.")
@click.option("--all", "everything", is_flag=True, help="Kill all processes and services.")
@json_option
@place_options
def stop(pids: tuple[int, ...], services: tuple[int, ...], everything: bool, as_json: bool) -> None:
    """End services, or kill processes in the sandbox.

    `pgfs ps` gives the PIDs and the numbers of services. If a process belongs to a service, that service is
    no longer restarted after a rollback. A database's server starts again with the next connection.

    Examples:
        pgfs stop 17
        pgfs stop --all
    """
    from pgfs.api.steps import sandbox_jobs

    stopped = sandbox_jobs.stop(open_workspace(), *pids, services=services, everything=everything)
    if as_json:
        output.json(stopped)
        return
    for process in stopped:
        output.say(f"Stopped {process_output.named(process)}.")
