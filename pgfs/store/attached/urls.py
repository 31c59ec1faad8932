"""Reads database URLs as applications write them, from a variable's value or from the text of a .env file."""

import getpass
import io
import re
from collections.abc import Mapping

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from pgfs.errors import UsageError
from pgfs.model import dsn
from pgfs.model.databases import Address
from pgfs.model.dsn import Dsn

_SCHEME = re.compile(r"(?:jdbc:)?(?:postgres(?:ql)?|postgis|pgsql|ecto)(?:\+\w+)?://", re.IGNORECASE)
_SSL = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
_CONNECT_SECONDS = "5"


def in_env_file(content: bytes, variable: str, environment: Mapping[str, str]) -> str | None:
    """The variable's value, with each ${NAME} filled in. As in dotenv's libraries, the environment wins."""
    found: dict[str, str] = {}
    for line in parse_stream(io.StringIO(content.decode("utf-8-sig", "replace"))):
        if line.key and line.value is not None:
            known = {**found, **environment}
            found[line.key] = "".join(atom.resolve(known) for atom in parse_variables(line.value))
    return found.get(variable)


def parse(url: str, variable: str, environment: Mapping[str, str]) -> Dsn:
    """Adds the environment's PG* variables, and drops what only a framework understands, such as Prisma's `schema`."""
    url, form = url.strip(), "write it as postgresql://USER:PASSWORD@HOST:5432/DATABASE, with ? and / percent-encoded"
    scheme = _SCHEME.match(url)
    place, _, query = url[scheme.end() if scheme else 0 :].partition("?")
    if not scheme or ("@" in query and "/" not in place):  # a password's start would pass for the port
        raise UsageError(f"{variable} does not hold a PostgreSQL URL.", form)
    given = dict(pair.partition("=")[::2] for pair in query.split("&"))
    if given.get("pgbouncer") == "true":
        raise UsageError(
            f"{variable} leads to a pooler, which pg_dump cannot use.", "give the direct URL, as in DIRECT_URL"
        )
    if mode := given.get("sslmode") or given.get("ssl"):
        given["sslmode"] = _SSL.get(mode.lower(), mode)
    query = "&".join(f"{key}={value}" for key, value in given.items() if key in dsn.KNOWN)
    try:
        host, *others = Dsn.parse(f"postgresql://{place}?{query}", environment).hosts()
    except UsageError as error:
        raise UsageError(error.cause.replace("The DSN", f"The URL in {variable}"), form) from None
    if others:
        raise UsageError(f"The URL in {variable} has several hosts.", "give a variable that names only the primary")
    settings = {key: value for key, value in host.settings.items() if key not in ("service", "servicefile")}
    password = {"password": environment["PGPASSWORD"]} if environment.get("PGPASSWORD") else {}
    return Dsn({"connect_timeout": _CONNECT_SECONDS, "application_name": "pgfs"} | password | settings)


def address_of(url: Dsn) -> Address:
    settings = url.settings
    user = settings.get("user") or getpass.getuser()
    host = settings.get("hostaddr") or settings.get("host", "")
    return Address(host, int(settings.get("port", 5432)), user, settings.get("dbname", user))
