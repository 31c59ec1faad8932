"""Runs a user's SQL on history, directly or in psql."""

import os
from typing import NamedTuple

from pgfs.api import read_checks
from pgfs.api.connection import ServerConnection
from pgfs.api.history import catch_up
from pgfs.model import paths
from pgfs.model.dsn import Dsn
from pgfs.model.refs import local_zone
from pgfs.store import server_info
from pgfs.store.pg import user_queries
from pgfs.store.pg.user_queries import QueryResult
from pgfs.store.private_server import binaries


class Invocation(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def query(connection: ServerConnection, text: str, as_json: bool = False) -> QueryResult:
    read_checks.require_whole_database(connection, "use SQL")
    catch_up(connection)
    return connection.call(user_queries.run(connection.database.dsn, paths.storable(text), as_json))


def psql(connection: ServerConnection) -> Invocation:
    """How to start psql on the same database, with no password among its arguments."""
    read_checks.require_whole_database(connection, "use SQL")
    program = binaries.psql()
    catch_up(connection)
    dsn: Dsn = connection.database.dsn
    environment = {name: value for name, value in os.environ.items() if name != "PGFS_DSN"}
    if password := dsn.settings.get("password"):
        environment["PGPASSWORD"] = password
    if zone := local_zone():
        environment.setdefault("PGTZ", zone)
    settings = dict(dsn.settings)
    if service_file := settings.pop("servicefile", None):
        environment["PGSERVICEFILE"] = service_file
    if len(hosts := dsn.hosts()) > 1 and "target_session_attrs" not in hosts[0].settings:
        is_standby = connection.call(server_info.is_standby(connection.database))
        settings["target_session_attrs"] = "any" if is_standby else "primary"
    return Invocation([program, str(Dsn(settings))], environment)
