import click

from pgfs.cli import output
from pgfs.cli.options import json_option, open_workspace, place, place_options
from pgfs.cli.parsers import Group
from pgfs.model.versions import spell


@click.group(cls=Group)
@place_options
def db() -> None:
    """Keep a database that goes back, and forks, with the files.

    Examples:
        pgfs db create shop
        pgfs db url shop
    """


@db.command()
@click.argument("name")
@click.option("--variable", metavar="VARIABLE", help="The variable in which `pgfs run` gives its URL.")
@click.option("--dry-run", is_flag=True, help="Check the request, and create nothing.")
@json_option
@place_options
def create(name: str, variable: str | None, dry_run: bool, as_json: bool) -> None:
    """Make a PostgreSQL database whose data is part of this branch.

    A rollback takes it back with the files, and a fork has its own copy. `pgfs run` puts its URL into
    DATABASE_URL, or for a further database into NAME_DATABASE_URL.

    Examples:
        pgfs db create shop
    """
    from pgfs.api.databases import catalog

    made = catalog.create_database(open_workspace(), name, variable=variable, dry_run=dry_run)
    if as_json:
        output.json(made)
    else:
        output.say(f"{'Would create' if dry_run else 'Created'} database {name}, on PostgreSQL {made.postgresql}.")
        output.note(f"pgfs run sets {made.variable} for a command, and {place().command('db', 'url', name)} prints it.")


@db.command()
@click.argument("name")
@click.option("--tcp", is_flag=True, help="Give a URL on 127.0.0.1, for drivers that cannot use a Unix socket.")
@json_option
@place_options
def url(name: str, tcp: bool, as_json: bool) -> None:
    """Print a database's URL, and start its server.

    The URL stays the same, has no password, and works only for you.

    Examples:
        psql "$(pgfs db url shop)"
    """
    from pgfs.api.databases import catalog

    found = catalog.database_url(open_workspace(), name, tcp=tcp)
    if as_json:
        output.json({"url": found})
    else:
        output.say(found)


@db.command("list")
@json_option
@place_options
def list_(as_json: bool) -> None:
    """List this branch's databases.

    Examples:
        pgfs db list
    """
    from pgfs.api.databases import catalog

    found = catalog.list_databases(open_workspace())
    if as_json:
        output.json(found)
    elif found:
        rows = [(each.name, each.variable, each.postgresql, "running" if each.running else "stopped") for each in found]
        output.table(rows, ("NAME", "VARIABLE", "POSTGRESQL", "STATE"))
    else:
        output.note("This branch has no database. pgfs db create NAME makes one.")


@db.command()
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Check the request, and remove nothing.")
@json_option
@place_options
def remove(name: str, dry_run: bool, as_json: bool) -> None:
    """Remove a database from this branch. History keeps it.

    Examples:
        pgfs db remove shop
    """
    from pgfs.api.databases import catalog

    done = catalog.remove_database(open_workspace(), name, dry_run=dry_run)
    if as_json:
        output.json(done)
    elif done.version:
        output.say(f"Removed database {name}. To take that back: {place().command('undo', spell(done.version))}")
    else:
        output.say(f"Would remove database {name}.")
