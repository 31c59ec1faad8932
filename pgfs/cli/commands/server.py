import click

from pgfs.cli import output
from pgfs.cli.options import json_option
from pgfs.cli.parsers import Group
from pgfs.model.reports import ServerStatus


@click.group(cls=Group)
def server() -> None:
    """Manage the private PostgreSQL server.

    pgfs uses it when it is given no DSN, and starts it when it is needed.

    Examples:
        pgfs server status
    """


@server.command()
@json_option
def start(as_json: bool) -> None:
    """Start it, creating it if need be.

    Examples:
        pgfs server start
    """
    from pgfs.api import server

    _show(server.start(), as_json)


@server.command()
@click.option("--force", is_flag=True, help="Even under mounts. They queue their writes until it is back.")
@json_option
def stop(force: bool, as_json: bool) -> None:
    """Stop it.

    Examples:
        pgfs server stop
    """
    from pgfs.api import server

    server.stop(force)
    _show(server.status(), as_json)


@server.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether it runs.

    Examples:
        pgfs server status
    """
    from pgfs.api import server

    _show(server.status(), as_json)


@server.command()
@json_option
def dsn(as_json: bool) -> None:
    """Print its DSN, for psql and other clients.

    Examples:
        psql "$(pgfs server dsn)"
    """
    from pgfs.api import server

    if as_json:
        output.json({"dsn": server.dsn()})
    else:
        output.say(server.dsn())


def _show(state: ServerStatus, as_json: bool) -> None:
    if as_json:
        output.json(state)
    elif state.running:
        output.say(
            f"The private server is running: PostgreSQL {state.postgresql}, pid {state.pid}, in {state.directory}."
        )
    else:
        output.say(f"The private server {'is stopped' if state.postgresql else 'has not been created yet'}.")
