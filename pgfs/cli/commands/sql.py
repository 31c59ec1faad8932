import os

import click

from pgfs.cli import query_output
from pgfs.cli.options import json_option, open_server, place_options
from pgfs.cli.parsers import Command

_VERSIONS = ("version", "via_version", "base", "source")


@click.command(cls=Command)
@click.argument("query", required=False)
@json_option
@place_options
def sql(query: str | None, as_json: bool) -> None:
    """Query history in SQL, or open psql.

    QUERY runs read-only. It sees every workspace that you may read, even with -w. Without QUERY, this opens
    psql. Good views to start from are pgfs.file_history, pgfs.operations and pgfs.savepoints.

    Examples:
        pgfs sql "select actor, count(*) from pgfs.operations group by 1"
    """
    from pgfs.api.reading import sql

    if query is None:
        if as_json:
            raise click.UsageError("--json needs a QUERY.")
        with open_server() as connection:
            arguments, environment = sql.psql(connection)
        os.execve(arguments[0], arguments, environment)
    table = sql.query(open_server(), query, as_json)
    query_output.print_rows(table.columns, table.types, table.rows, as_json, _VERSIONS)
