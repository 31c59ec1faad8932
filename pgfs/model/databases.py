"""Development databases: how a tree defines one, and the reports on them. docs/guides/databases.md explains them."""

import re

import msgspec

from pgfs.errors import UsageError
from pgfs.model.limits import DATABASES

DEFAULT_VARIABLE = "DATABASE_URL"
DEFINITION, DATA, SNAPSHOT = "database.json", "data", "snapshot"
"""The names in a database's directory. An attached database has a snapshot instead of data."""
MANIFEST = "manifest.json"
MAX_ATTACHED_BYTES = 1 << 30
ADMINISTRATOR = "postgres"
"""The role for pgfs's own statements. Clients have a role that is named after the database."""
SERVER_ACTOR = "pgfs"
"""The actor of a server's housekeeping. What a client changes is logged under the client's actor and step."""
SHARED_MARK = "/shared"
"""A step that connects is noted as a reader of the database's directory, and with this ending if it is not alone."""

_NAME, _VARIABLE = re.compile(r"[a-z][a-z0-9_-]{0,29}"), re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VERBS = {"added": "created", "created": "created", "deleted": "removed"}
_TAKEN = re.compile(r"postgres|template[01]|public|none|pg_.*")


class Address(msgspec.Struct, frozen=True):
    """What a URL says about where a database is. It has no password."""

    host: str
    port: int
    user: str
    database: str

    def __str__(self) -> str:
        return f"{self.user}@{self.host}:{self.port}/{self.database}"


class Attachment(msgspec.Struct, frozen=True):
    """How to reach a database that lives elsewhere."""

    address: Address
    env_file: str
    """Where to look for the variable if the environment lacks it, from the tree's root."""
    max_bytes: int


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of database.json."""

    variable: str
    """The variable that holds its URL."""
    postgresql: int
    """The major version that its data needs."""
    attached: Attachment | None = None
    """None for a database that lives in the branch."""


class Manifest(msgspec.Struct, frozen=True):
    """The content of a snapshot's manifest.json."""

    digest: str
    """Equal for snapshots with the same schema, rows and sequence values."""
    postgresql: int
    tools: int
    """The major version of the pg_dump that made it."""
    cluster: str | None
    """The server's system identifier."""
    roles: list[str]
    """Those that the schema mentions."""
    search_path: str
    since: float = 0
    """The last time, in seconds since 1970, at which the database was seen with other content."""


class Snapshots(msgspec.Struct, frozen=True):
    """The outcome of taking a branch's snapshots."""

    failures: list[str] = []
    settings: dict[str, dict[str, str]] = {}
    """By database, those of the URL that was found, with its password."""


class DevelopmentDatabase(msgspec.Struct, frozen=True):
    name: str
    variable: str
    postgresql: int
    running: bool = False
    version: str | None = None
    """After a creation or a removal, the version that `undo` takes."""
    dry_run: bool = False
    address: str | None = None
    """For an attached database, USER@HOST:PORT/DATABASE."""
    failure: str | None = None
    """Why this machine's last attempt at a snapshot failed."""


def directory_of(name: str) -> str:
    """From the tree's root."""
    return f"{DATABASES}/{name}"


def name_in(path: bytes) -> str | None:
    """The database that a path belongs to."""
    top = DATABASES.encode() + b"/"
    return path[len(top) :].partition(b"/")[0].decode(errors="replace") if path.startswith(top) else None


def of_state(path: bytes) -> str | None:
    """As name_in(), but not for the snapshots of an attached database, which pgfs takes by itself."""
    name = name_in(path)
    return name if name and path.split(b"/")[4:5] in ([DEFINITION.encode()], [DATA.encode()]) else None


def described(name: str, change: str = "modified") -> str:
    """As in "database shop changed"."""
    return f"database {name} {_VERBS.get(change, 'changed')}"


def validate_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        rule = "has up to 30 lower-case letters, digits, - and _, and begins with a letter"
        raise UsageError(f"{name!r} cannot name a database: a name {rule}.", "use one such as shop")
    if _TAKEN.fullmatch(name):
        raise UsageError(f"PostgreSQL keeps the name {name} for itself.", "use one such as shop")


def validate_variable(variable: str) -> None:
    if not _VARIABLE.fullmatch(variable):
        # It may be a URL with a password, as from $DATABASE_URL, so it is not repeated.
        raise UsageError("That is not the name of a variable.", f"give a name such as {DEFAULT_VARIABLE}, without a $")
