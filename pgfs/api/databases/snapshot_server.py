"""Loads an attached database's snapshot into a scratch server."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence

from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.databases.scratch_server import ScratchServer, scratch_server
from pgfs.api.databases.session import Session
from pgfs.daemon.services import postgres
from pgfs.errors import PgfsError
from pgfs.model.dsn import Dsn
from pgfs.model.sql_text import literal, quoted
from pgfs.store.attached import dumps
from pgfs.store.private_server import binaries

_ACTS_ELSEWHERE = re.compile(r"(COMMENT - )?(EVENT TRIGGER|PUBLICATION|USER MAPPING) ")
_NEEDS_SUPERUSER = re.compile(r"(SCHEMA|EXTENSION) ")
# A foreign key that is made after the rows would be checked against the tables that stay empty.
_AFTER_KEYS = re.compile(r"(TABLE DATA|BLOBS|CHECK CONSTRAINT|TRIGGER|COMMENT) ")
_REFRESH = "MATERIALIZED VIEW DATA "


@contextlib.contextmanager
def loaded(
    snapshotter: Snapshotter, attached: Attached, name: str, with_rights: bool = False
) -> Iterator[ScratchServer]:
    """The server has the snapshot in the database `name`, where a role of that name owns everything.

    `with_rights` gives the tables their owners and grants instead, and all else to the role of the database's URL.
    """
    with _empty_servers(name, attached) as (server,):
        with snapshotter.unpacked(attached) as dump:
            _fill(snapshotter, server, name, attached, dump, dump.entries(), with_rights)
        yield server


@contextlib.contextmanager
def loaded_to_compare(snapshotter: Snapshotter, old: Attached, new: Attached) -> Iterator[list[ScratchServer]]:
    """As loaded() for each, but the tables whose rows are equal stay empty, and so do materialized views."""
    with _empty_servers(old.name, old, new) as servers:
        with snapshotter.unpacked(old) as before, snapshotter.unpacked(new) as after:
            equal = dumps.equal_tables(before, after)
            for server, attached, dump in zip(servers, (old, new), (before, after), strict=True):
                entries = [e for e in dump.entries() if e.label not in equal and not e.label.startswith(_REFRESH)]
                entries.sort(key=lambda entry: bool(_AFTER_KEYS.match(entry.label)))
                _fill(snapshotter, server, old.name, attached, dump, entries)
        yield servers


@contextlib.contextmanager
def _empty_servers(name: str, *snapshots: Attached) -> Iterator[list[ScratchServer]]:
    """One for each snapshot."""
    major, tools = postgres.programs()[1], max(each.manifest.tools for each in snapshots if each.manifest)
    if major < tools:
        raise PgfsError(
            f"Loading a snapshot of {snapshots[0].name} needs a PostgreSQL server of version {tools} or later.",
            binaries.remedy(tools),
        )
    with contextlib.ExitStack() as held:
        first, *others = servers = [held.enter_context(scratch_server(major)) for _ in snapshots]
        postgres.initialise(first.data, name)
        for other in others:
            shutil.copytree(first.data, other.data, dirs_exist_ok=True)  # far quicker than initdb
        for server in servers:
            server.start()
        yield servers


def _fill(
    snapshotter: Snapshotter, server: ScratchServer, name: str, attached: Attached, dump: dumps.Dump,
    entries: list[dumps.Entry], with_rights: bool = False,
) -> None:  # fmt: skip
    manifest, user, own = attached.manifest, attached.attachment.address.user, quoted(name)
    assert manifest
    with Session(snapshotter.workspace.connection, server.dsn(name)) as session:
        for role in {user, *manifest.roles} - {row[0] for row in session.rows("select rolname from pg_roles")}:
            session.execute(f"create role {quoted(role)}")
        entries = [entry for entry in entries if not _ACTS_ELSEWHERE.match(entry.label)]
        _load(dump, [entry for entry in entries if _NEEDS_SUPERUSER.match(entry.label)], server.dsn(name, name))
        # Loading runs the database's own functions, which an agent may have written.
        session.execute(f"alter role {own} nosuperuser bypassrls")
        session.execute(f"alter role {own} set session_replication_role = replica")  # new rows are checked by no key
        _load(dump, [entry for entry in entries if not _NEEDS_SUPERUSER.match(entry.label)], server.dsn(name, name))
        session.execute(f"alter role {own} reset session_replication_role")
        if with_rights:
            session.execute(f"alter role {quoted(user)} superuser")  # as the owner of some extensions must be
            session.execute(f"reassign owned by {own} to {quoted(user)}")
            _give_owners(session, entries)
            _load(dump, [entry for entry in entries if entry.label.startswith("ACL ")], server.dsn(name), ())
        path = manifest.search_path.replace('"$user"', quoted(user))
        session.execute(f"""
            select set_config('search_path', {literal(path)}, true);
            alter database {own} set search_path from current""")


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
