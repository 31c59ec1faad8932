"""Loads an attached database's snapshot into a scratch server."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.databases.scratch_server import ScratchServer, scratch_server
from pgfs.api.databases.session import Session
from pgfs.daemon.services import postgres
from pgfs.errors import PgfsError
from pgfs.model.dsn import Dsn
from pgfs.model.sql_text import literal, quoted
from pgfs.store.attached import dumps

_ACTS_ELSEWHERE = re.compile(r"(COMMENT - )?(EVENT TRIGGER|PUBLICATION|USER MAPPING) ")
_NEEDS_SUPERUSER = re.compile(r"(SCHEMA|EXTENSION) ")


@contextlib.contextmanager
def loaded(
    snapshotter: Snapshotter, attached: Attached, name: str, with_rights: bool = False
) -> Iterator[ScratchServer]:
    """The server has the snapshot in the database `name`, where a role of that name owns everything.

    `with_rights` gives the tables their owners and grants instead.
    """
    manifest, connection = attached.manifest, snapshotter.workspace.connection
    assert manifest
    if (major := postgres.programs()[1]) < manifest.tools:
        raise PgfsError(
            f"Loading a snapshot of {attached.name} needs a PostgreSQL server of version {manifest.tools} or later.",
            f"install one (apt-get install postgresql-{manifest.tools}), or set PGFS_PG_BIN to its bin directory",
        )
    with scratch_server(major) as server:
        postgres.initialise(server.data, name)
        server.start()
        with Session(connection, server.dsn(name)) as session, snapshotter.unpacked(attached) as dump:
            for role in set(manifest.roles) - {row[0] for row in session.rows("select rolname from pg_roles")}:
                session.execute(f"create role {quoted(role)}")
            entries = [entry for entry in dump.entries() if not _ACTS_ELSEWHERE.match(entry.label)]
            _load(dump, [entry for entry in entries if _NEEDS_SUPERUSER.match(entry.label)], server.dsn(name, name))
            # Loading runs the database's own functions, which an agent may have written.
            session.execute(f"alter role {quoted(name)} nosuperuser bypassrls")
            _load(dump, [entry for entry in entries if not _NEEDS_SUPERUSER.match(entry.label)], server.dsn(name, name))
            path = manifest.search_path.replace('"$user"', quoted(attached.attachment.address.user))
            if with_rights:
                _give_owners(session, entries)
                _load(dump, [entry for entry in entries if entry.label.startswith("ACL ")], server.dsn(name), ())
            session.execute(f"""
                select set_config('search_path', {literal(path)}, true);
                alter database {quoted(name)} set search_path from current""")
        yield server


def _give_owners(session: Session, entries: list[dumps.Entry]) -> None:
    """A table's label ends with its owner."""
    statements = session.rows(
        "select format('alter table %s owner to %I', c.oid::regclass, rolname)"
        " from pg_class c join pg_namespace n on n.oid = relnamespace, pg_roles"
        " where relkind in ('r', 'p') and concat_ws(' ', 'TABLE', nspname, relname, rolname) = any($1::text[])",
        [entry.label for entry in entries],
    )
    for (statement,) in statements:
        session.execute(statement)


def _load(dump: dumps.Dump, entries: list[dumps.Entry], target: Dsn, more: Sequence[str] = ("--no-acl",)) -> None:
    options = ["--single-transaction", "--no-owner", "--no-tablespaces", "--no-security-labels", *more]
    with dump.restoring(entries) as command:
        dumps.run([*command, *options, *dumps.connecting(target)])
