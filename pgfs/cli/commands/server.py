import click

from pgfs.cli import output
from pgfs.cli.options import exit_on_signals, json_option
from pgfs.cli.parsers import Group
from pgfs.model.server import ServerStatus
from pgfs.util import sizes


@click.group(cls=Group)
def server() -> None:
    """Manage the private PostgreSQL server.

    pgfs uses this server when you give it no DSN, and starts the server whenever a command needs it.

    Examples:
        pgfs server status
    """


@server.command()
@json_option
def start(as_json: bool) -> None:
    """Start the private server, and create it first if necessary.

    Examples:
        pgfs server start
    """
    from pgfs.api.admin import server

    _show(server.start(), as_json)


@server.command()
@click.option(
    "--force", is_flag=True, help="Stop even if mounts use the server. They queue their writes until it is back."
)
@json_option
def stop(force: bool, as_json: bool) -> None:
    """Stop the private server.

    Examples:
        pgfs server stop
    """
    from pgfs.api.admin import server

    server.stop(force)
    _show(server.status(), as_json)


@server.command()
@click.option(
    "--force", is_flag=True, help="Upgrade even if mounts use the server. They treat the upgrade as an outage."
)
@click.option("--dry-run", is_flag=True, help="Only show the old and new versions, and the disk space needed.")
@json_option
def upgrade(force: bool, dry_run: bool, as_json: bool) -> None:
    """Upgrade the private server to the newest installed PostgreSQL.

    Set PGFS_PG_BIN to choose another installation. pgfs upgrades a copy of the data, and compares every table
    before it deletes the old data. If the upgrade fails or is killed, nothing is lost.

    Examples:
        pgfs server upgrade --dry-run
        pgfs server upgrade
    """
    from pgfs.api.admin import server

    exit_on_signals()
    with output.progress() as show:
        done = server.upgrade(force=force, dry_run=dry_run, progress=show)
    change = f"the private server from PostgreSQL {done.before} to {done.after}, in {done.programs}"
    if as_json:
        output.json(done)
    elif done.upgraded:
        output.say(f"Upgraded {change}. Every table is verified, and the old data is deleted.")
    elif done.before != done.after:
        output.say(f"Would upgrade {change}. That needs {sizes.spell(done.needed_bytes)} while it runs.")
    else:
        output.say(f"The private server has PostgreSQL {done.before}, and no newer version was found.")
        output.note("For one in an unusual place, set PGFS_PG_BIN to its bin directory.")


@server.command()
@json_option
def status(as_json: bool) -> None:
    """Show whether the private server is running.

    Examples:
        pgfs server status
    """
    from pgfs.api.admin import server

    _show(server.status(), as_json)


@server.command()
@json_option
def dsn(as_json: bool) -> None:
    """Print the private server's DSN, for psql and other clients.

    Examples:
        psql "$(pgfs server dsn)"
    """
    from pgfs.api.admin import server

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
