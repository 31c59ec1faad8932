import click

from pgfs.cli import output, values
from pgfs.cli.options import json_option, open_workspace, place, place_options, yes_option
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
@click.option("--from", "source", metavar="ATTACHED", help="Start with a copy of this attached database.")
@click.option("--dry-run", is_flag=True, help="Check the request, and create nothing.")
@json_option
@place_options
def create(name: str, variable: str | None, source: str | None, dry_run: bool, as_json: bool) -> None:
    """Make a PostgreSQL database whose data is part of this branch.

    A rollback takes it back with the files, and a fork has its own copy. `pgfs run` puts its URL into
    DATABASE_URL, or for a further database into NAME_DATABASE_URL. In a fork, a copy of an attached database
    takes over that one's variable.

    Examples:
        pgfs db create shop
        pgfs db create own --from shop
    """
    from pgfs.api.databases import catalog

    made = catalog.create_database(open_workspace(), name, variable=variable, source=source, dry_run=dry_run)
    if as_json:
        output.json(made)
    else:
        output.say(f"{'Would create' if dry_run else 'Created'} database {name}, on PostgreSQL {made.postgresql}.")
        output.note(f"pgfs run sets {made.variable} for a command, and {place().command('db', 'url', name)} prints it.")
        if source:
            output.note(f"A command that takes its URL from .env instead still reaches {source}.")


@db.command()
@click.argument("name")
@click.option(
    "--url-from", default="DATABASE_URL", metavar="VARIABLE", help="The variable with its URL; by default DATABASE_URL."
)
@click.option("--env-file", metavar="PATH", help="Where else that variable is; by default the nearest .env.")
@click.option("--max-size", default="1GiB", metavar="SIZE", help="Refuse a larger database; by default 1GiB.")
@click.option("--dry-run", is_flag=True, help="Check that a snapshot can be taken, and store nothing.")
@json_option
@place_options
def attach(name: str, url_from: str, env_file: str | None, max_size: str, dry_run: bool, as_json: bool) -> None:
    """Protect a PostgreSQL database on another server with snapshots.

    pgfs takes one with each savepoint, before each task, and before each step that is risky or runs a database
    client. It never stores the password, and only `pgfs db restore` writes to the database.

    Examples:
        pgfs db attach shop --url-from DATABASE_URL
    """
    from pgfs.api.databases import attachment

    made = attachment.attach_database(
        open_workspace(), name, url_from=url_from, env_file=env_file, max_size=max_size, dry_run=dry_run
    )
    if as_json:
        output.json(made)
    elif dry_run:
        output.say(f"Would attach {made.address} as {name}.")
    else:
        output.say(f"Attached {made.address} as {name}, and took its first snapshot.")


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
        states = [f"attached: {e.address}" if e.address else "running" if e.running else "stopped" for e in found]
        rows = [(each.name, each.variable, each.postgresql, state) for each, state in zip(found, states, strict=True)]
        output.table(rows, ("NAME", "VARIABLE", "POSTGRESQL", "STATE"))
        for each in found:
            if each.failure:
                output.note(f"warning: The last snapshot of {each.name} failed. {each.failure}")
    else:
        output.note("This branch has no database. pgfs db create NAME makes one.")


@db.command()
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Check the request, and remove nothing.")
@json_option
@place_options
def remove(name: str, dry_run: bool, as_json: bool) -> None:
    """Remove a database from this branch. History keeps it.

    An attached database itself is left alone, and gets no more snapshots.

    Examples:
        pgfs db remove shop
    """
    from pgfs.api.databases import catalog

    done = catalog.remove_database(open_workspace(), name, dry_run=dry_run)
    if as_json:
        output.json(done)
    elif done.version:
        verb = "Detached" if done.address else "Removed"
        output.say(f"{verb} database {name}. To take that back: {place().command('undo', spell(done.version))}")
    else:
        output.say(f"Would {'detach' if done.address else 'remove'} database {name}.")


@db.command()
@click.argument("name")
@click.argument("query", required=False)
@click.option("--at", type=values.REF, metavar="REF", help="Read the database as it was then, or on another branch.")
@json_option
@place_options
def sql(name: str, query: str | None, at: str | None, as_json: bool) -> None:
    """Run SQL on a database, or open psql.

    QUERY runs in one transaction, and the result of its last statement is printed. With --at, the database is
    read-only, and the present is not touched. For an attached database, it always reads a snapshot.

    Examples:
        pgfs db sql shop "select count(*) from item"
        pgfs db sql shop --at "10m ago"
    """
    import signal
    import subprocess

    from pgfs.api.databases import queries
    from pgfs.cli import query_output

    if query is None:
        if as_json:
            raise click.UsageError("--json needs a QUERY.")
        with queries.psql(open_workspace(), name, at) as (arguments, environment):
            signal.signal(signal.SIGINT, lambda *_: None)  # it is meant for psql's query
            status = subprocess.call(arguments, env=environment)
        raise SystemExit(int(status != 0))
    result = queries.query_database(open_workspace(), name, query, at=at)
    if as_json or result.columns:
        query_output.print_rows(result.columns, result.types, result.rows, as_json)
    else:
        output.say(result.status)


@db.command()
@click.argument("name")
@click.argument("refs", type=values.REF, nargs=-1, metavar="[REF [REF]]")
@click.option("--rows", is_flag=True, help="Also show each row that was added, changed or deleted.")
@json_option
@place_options
def diff(name: str, refs: tuple[str, ...], rows: bool, as_json: bool) -> None:
    """Show how a database's schema and rows differ between two refs.

    With no REF, this compares the latest savepoint with now. With one, it compares REF with now.

    Examples:
        pgfs db diff shop
        pgfs db diff shop task:last^ task:last --rows
    """
    from pgfs.api.databases.diff import diff_database
    from pgfs.cli.database_output import DiffPrinter

    if len(refs) > 2:
        raise click.UsageError("At most two refs can be compared.")
    history, printer = open_workspace().history(), DiffPrinter(name, rows, as_json)
    if rows:
        printer.end(diff_database(history, name, *refs, on_row=printer.row))
    else:
        with output.progress() as progress:
            found = diff_database(history, name, *refs, progress=progress)
        printer.end(found)


@db.command()
@click.argument("name")
@click.argument("ref", type=values.REF)
@click.option("--table", "tables", metavar="TABLE", multiple=True, help="Restore only this table. May be repeated.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--force", is_flag=True, help="For an attached database: allow another server at the same address.")
@yes_option
@json_option
@place_options
def restore(name: str, ref: str, tables: tuple[str, ...], dry_run: bool, force: bool, yes: bool, as_json: bool) -> None:
    """Put a database, or some of its tables, back as at REF.

    REF may be on any branch, so this also takes a fork's database. It does all or nothing, and changes no file.
    For an attached database, it shows what would change, asks, and takes a snapshot first.

    Examples:
        pgfs db restore shop try-1
        pgfs db restore shop task:last^ --table orders
    """
    from functools import partial

    from pgfs.api.databases.restore import restore_database
    from pgfs.cli import database_output

    confirm = partial(database_output.confirm_restore, ref, yes, as_json)
    with output.progress() as progress:
        done = restore_database(
            open_workspace(), name, ref, tables=tables, confirm=confirm, force=force, dry_run=dry_run, progress=progress
        )
    what = database_output.restored_part(done)
    if as_json:
        output.json(done)
    elif done.undo:
        output.say(f"Restored {what} from {ref}. To take that back: {place().command(*done.undo)}")
    elif done.diff and (done.address or not done.diff.is_empty):
        database_output.print_preview(done.diff)
        output.note(f"Would restore {what} from {ref}. Nothing was changed.")
    else:
        output.say(f"Nothing differs from {ref} in {what}.")
    for warning in done.warnings:
        output.note(f"warning: {warning}")
