"""Creates, lists and removes a branch's development databases, and gives out their URLs."""

import os
import tempfile
from pathlib import Path

import msgspec

from pgfs.api import identity, policy_checks
from pgfs.api.attached import snapshots
from pgfs.api.databases import snapshot_edits, snapshot_server
from pgfs.api.databases.session import Session
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle, writing_daemon
from pgfs.api.history import History
from pgfs.api.mounts import private_mounts
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.services import postgres
from pgfs.daemon.services.endpoints import Endpoints
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.history.edits.draft import Draft
from pgfs.model import databases, names, paths
from pgfs.model.databases import DATA, DEFAULT_VARIABLE, DEFINITION, Definition, DevelopmentDatabase
from pgfs.model.limits import DATABASES
from pgfs.model.operations import Attributes
from pgfs.model.progress import unseen
from pgfs.model.sql_text import quoted
from pgfs.model.versions import spell
from pgfs.store.trees import Trees
from pgfs.transfer import overlay


def definitions(history: History, ref: str = "now") -> dict[str, Definition]:
    """The databases of a tree, by name."""
    connection, version = history.connection, spell(history.version(ref))
    trees, view = Trees(connection.database, history.branch.workspace_id), history.view(version)
    top = connection.call(trees.find(view, DATABASES))
    found = sorted(name.decode() for name, _, _ in connection.call(trees.listing(view, top))) if top else []
    rooted = history.from_root()
    return {
        name: postgres.decoded(name, b"".join(rooted.cat(version, f"{databases.directory_of(name)}/{DEFINITION}")))
        for name in found
    }


def definition_of(history: History, name: str, ref: str = "now") -> Definition:
    if name not in (found := definitions(history, ref)):
        where = history.branch if ref == "now" else ref
        raise PgfsError(f"{where} has no database {name!r}.", "pgfs db list" if found else "pgfs db create NAME")
    return found[name]


def create_database(
    workspace: WorkspaceHandle,
    name: str,
    *,
    variable: str | None = None,
    source: str | None = None,
    dry_run: bool = False,
) -> DevelopmentDatabase:
    """Makes a PostgreSQL database whose data is part of the branch. run() puts its URL into `variable`.

    That is DATABASE_URL by default, or NAME_DATABASE_URL if another database has it. The database is empty, or a copy
    of the attached database `source`. In a fork, a copy takes over its source's variable.
    """
    databases.validate_name(name)
    workspace.require_writable()
    original = None if source is None else definition_of(workspace.history(), source)
    if original and not original.attached:
        raise UsageError(f"{source} lives in the branch, so a fork is a copy of it.", "pgfs fork NAME")
    if original and variable is None and workspace.branch.name != names.MAIN:
        variable = original.variable
    variable = free_variable(workspace, name, variable, source)
    definition = Definition(variable, postgres.programs()[1])
    if dry_run:
        return DevelopmentDatabase(name, variable, definition.postgresql, dry_run=True)
    with tempfile.TemporaryDirectory(prefix="pgfs-db-", dir="/tmp" if source else None) as scratch:
        if source:
            _copy(workspace, source, name, Path(scratch, DATA))
        else:
            postgres.initialise(Path(scratch, DATA), name)
        Path(scratch, DEFINITION).write_bytes(msgspec.json.encode(definition))
        version = add_directory(workspace, name, Path(scratch))
    return DevelopmentDatabase(name, variable, definition.postgresql, version=version)


def _copy(workspace: WorkspaceHandle, source: str, name: str, data: Path) -> None:
    with snapshots.Snapshotter(workspace) as snapshotter:
        latest = snapshot_edits.refreshed(snapshotter, source)
        with snapshot_server.loaded(snapshotter, latest, name) as server:
            with Session(workspace.connection, server.dsn(name)) as session:
                session.execute(f"alter role {quoted(name)} superuser")
            server.stop()
            server.data.rename(data)  # both are in /tmp


def add_directory(workspace: WorkspaceHandle, name: str, directory: Path) -> str | None:
    """Makes a local directory that of a new database. Returns the edit's version."""
    top = paths.in_tree(databases.directory_of(name))
    with snapshot_edits.stored(workspace, directory, "The database") as items:

        async def build(draft: Draft) -> None:
            if await draft.find(top):
                raise _exists(workspace, name)
            for above in list(paths.upwards(top))[-2:0:-1]:
                if not await draft.find(above):
                    await draft.put(above, Attributes.new(0o40700, os.geteuid(), os.getegid()))
            await overlay.lay_over(draft, top, items, unseen)

        return atomic_edit.apply(workspace, "edit", build).version


def list_databases(workspace: WorkspaceHandle) -> list[DevelopmentDatabase]:
    """The branch's development databases, by name."""
    running = workspace.ask(protocol.ListServices(), list[str]) or []
    return [
        DevelopmentDatabase(
            name, each.variable, each.postgresql, postgres.service_name(name) in running,
            address=str(each.attached.address) if each.attached else None,
            failure=snapshots.note_of(each.attached.address).failure if each.attached else None,
        )
        for name, each in definitions(workspace.history()).items()
    ]  # fmt: skip


def remove_database(workspace: WorkspaceHandle, name: str, *, dry_run: bool = False) -> DevelopmentDatabase:
    """Removes a database from this branch. History keeps it, so undo() brings it back.

    For an attached database, it only ends the snapshots.
    """
    found = definition_of(workspace.history(), name)
    if not dry_run:
        policy_checks.require(workspace, "take-back-others", f"remove database {name}")
    top = paths.in_tree(databases.directory_of(name))
    edit = atomic_edit.apply(workspace, "edit", lambda draft: draft.remove(top), dry_run)
    address = str(found.attached.address) if found.attached else None
    return DevelopmentDatabase(name, found.variable, found.postgresql, False, edit.version, dry_run, address)


def database_url(workspace: WorkspaceHandle, name: str, *, tcp: bool = False) -> str:
    """The database's URL, which stays the same. With `tcp`, one on the loopback interface instead of a Unix socket.

    It starts the server. A branch that is not mounted stays mounted under PGFS_HOME, until stop(everything=True).
    """
    workspace.require_writable()
    mounted = writing_daemon(workspace.branch)  # it answers far sooner than a new connection to the store
    shown = postgres.defined_in(mounted.record.path) if mounted else {}
    definition = shown.get(name) or definition_of(workspace.history(), name)
    own = registry.read(confined.key) if (confined := identity.confinement()) else None
    if confined and not (own and own.branch.key == workspace.branch.key):
        raise RefusedError("A sandbox can reach only its own branch's database.", "pgfs run --sandbox --branch NAME")
    if definition.attached:
        raise UsageError(f"{name} is attached, so pgfs does not keep its URL.", f"it is in {definition.variable}")
    with private_mounts.borrowed(workspace.connection, workspace.branch, ()):
        daemon = Daemon.reach(own) if own else writing_daemon(workspace.branch)
        assert daemon
        daemon.ask(protocol.OpenDatabases(tcp, keeps_mount=not confined, sandbox=bool(confined)), type(None))
        postgres.start(postgres.serving(daemon), name, definition)
    return Endpoints(workspace.branch).url(name, tcp)


def free_variable(workspace: WorkspaceHandle, name: str, wanted: str | None, source: str | None = None) -> str:
    """The variable for a new database. A copy may ask for that of its `source`."""
    if wanted is not None:
        databases.validate_variable(wanted)
    if name in (existing := definitions(workspace.history())):
        raise _exists(workspace, name)
    users = {each.variable: other for other, each in existing.items() if not (wanted and other == source)}
    own = f"{name.upper().replace('-', '_')}_{DEFAULT_VARIABLE}"
    if (variable := wanted or (own if DEFAULT_VARIABLE in users else DEFAULT_VARIABLE)) in users:
        raise UsageError(f"{variable} holds the URL of database {users[variable]}.", "give another variable")
    return variable


def _exists(workspace: WorkspaceHandle, name: str) -> PgfsError:
    return PgfsError(f"{workspace.branch} has a database {name} already.", "pgfs db list")
