"""Creates, lists and removes a branch's development databases, and gives out their URLs."""

import os
import tempfile
from pathlib import Path

import msgspec

from pgfs.api import identity, policy_checks
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle, writing_daemon
from pgfs.api.history import History
from pgfs.api.limits.disk_limit import DiskLimit
from pgfs.api.limits.ingestion import ingest_for
from pgfs.api.mounts import private_mounts
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.services import postgres
from pgfs.daemon.services.endpoints import Endpoints
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.history.edits.draft import Draft
from pgfs.model import databases, paths
from pgfs.model.databases import DATA, DEFAULT_VARIABLE, DEFINITION, Definition, DevelopmentDatabase
from pgfs.model.limits import DATABASES
from pgfs.model.operations import Attributes
from pgfs.model.progress import unseen
from pgfs.model.versions import spell
from pgfs.store.trees import Trees
from pgfs.transfer import directory_reader, overlay
from pgfs.transfer.tally import Tally


def definitions(history: History, ref: str = "now") -> dict[str, Definition]:
    """The databases of a tree, by name."""
    connection, version = history.connection, spell(history.version(ref))
    trees, view = Trees(connection.database, history.branch.workspace_id), history.view(version)
    top = connection.call(trees.find(view, DATABASES))
    names = sorted(name.decode() for name, _, _ in connection.call(trees.listing(view, top))) if top else []
    rooted = history.from_root()
    return {
        name: postgres.decoded(name, b"".join(rooted.cat(version, f"{databases.directory_of(name)}/{DEFINITION}")))
        for name in names
    }


def definition_of(history: History, name: str, ref: str = "now") -> Definition:
    if name not in (found := definitions(history, ref)):
        where = history.branch if ref == "now" else ref
        raise PgfsError(f"{where} has no database {name!r}.", "pgfs db list" if found else "pgfs db create NAME")
    return found[name]


def create_database(
    workspace: WorkspaceHandle, name: str, *, variable: str | None = None, dry_run: bool = False
) -> DevelopmentDatabase:
    """Makes an empty PostgreSQL database whose data is part of the branch. run() puts its URL into `variable`.

    That is DATABASE_URL by default, or NAME_DATABASE_URL if another database has it.
    """
    databases.validate_name(name)
    workspace.require_writable()
    variable = _free_variable(workspace, name, variable)
    if dry_run:
        return DevelopmentDatabase(name, variable, postgres.programs()[1], dry_run=True)
    connection, top = workspace.connection, paths.in_tree(databases.directory_of(name))
    with tempfile.TemporaryDirectory(prefix="pgfs-db-") as scratch:
        definition = Definition(variable, postgres.initialise(Path(scratch, DATA), name))
        Path(scratch, DEFINITION).write_bytes(msgspec.json.encode(definition))
        with connection.pinning(workspace.branch.workspace_id, None):
            with ingest_for(workspace, Tally("Creating", unseen), DiskLimit(connection, "The database")) as ingest:
                items = directory_reader.read(Path(scratch), ingest)[0]

            async def build(draft: Draft) -> None:
                if await draft.find(top):
                    raise _exists(workspace, name)
                for above in list(paths.upwards(top))[-2:0:-1]:
                    if not await draft.find(above):
                        await draft.put(above, Attributes.new(0o40700, os.geteuid(), os.getegid()))
                await overlay.lay_over(draft, top, items, unseen)

            edit = atomic_edit.apply(workspace, "edit", build)
    return DevelopmentDatabase(name, variable, definition.postgresql, version=edit.version)


def list_databases(workspace: WorkspaceHandle) -> list[DevelopmentDatabase]:
    """The branch's development databases, by name."""
    running = workspace.ask(protocol.ListServices(), list[str]) or []
    return [
        DevelopmentDatabase(name, each.variable, each.postgresql, postgres.service_name(name) in running)
        for name, each in definitions(workspace.history()).items()
    ]


def remove_database(workspace: WorkspaceHandle, name: str, *, dry_run: bool = False) -> DevelopmentDatabase:
    """Removes a database from this branch. History keeps it, so undo() brings it back."""
    found = definition_of(workspace.history(), name)
    if not dry_run:
        policy_checks.require(workspace, "take-back-others", f"remove database {name}")
    top = paths.in_tree(databases.directory_of(name))
    edit = atomic_edit.apply(workspace, "edit", lambda draft: draft.remove(top), dry_run)
    return DevelopmentDatabase(name, found.variable, found.postgresql, version=edit.version, dry_run=dry_run)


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
    with private_mounts.borrowed(workspace.connection, workspace.branch, ()):
        daemon = Daemon.reach(own) if own else writing_daemon(workspace.branch)
        assert daemon
        daemon.ask(protocol.OpenDatabases(tcp, keeps_mount=not confined, sandbox=bool(confined)), type(None))
        postgres.start(postgres.serving(daemon), name, definition)
    return Endpoints(workspace.branch).url(name, tcp)


def _free_variable(workspace: WorkspaceHandle, name: str, wanted: str | None) -> str:
    if wanted is not None:
        databases.validate_variable(wanted)
    if name in (existing := definitions(workspace.history())):
        raise _exists(workspace, name)
    users = {each.variable: other for other, each in existing.items()}
    own = f"{name.upper().replace('-', '_')}_{DEFAULT_VARIABLE}"
    if (variable := wanted or (own if DEFAULT_VARIABLE in users else DEFAULT_VARIABLE)) in users:
        raise UsageError(f"{variable} holds the URL of database {users[variable]}.", "give another with --variable")
    return variable


def _exists(workspace: WorkspaceHandle, name: str) -> PgfsError:
    return PgfsError(f"{workspace.branch} has a database {name} already.", f"pgfs db url {name}")
