"""Runs a server on a database as it was at some version. The branch and its history are not touched."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from pgfs import config
from pgfs.api.attached.snapshots import Snapshotter
from pgfs.api.databases import catalog, snapshot_server
from pgfs.api.databases.scratch_mount import ScratchMount
from pgfs.api.databases.scratch_server import scratch_server
from pgfs.api.databases.scratch_tree import ScratchTree
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.errors import PgfsError
from pgfs.history.databases.copier import require_whole
from pgfs.model import databases, wal
from pgfs.model.dsn import Dsn
from pgfs.model.versions import spell
from pgfs.store.content import keyring
from pgfs.store.trees import Trees


class PastDatabase(NamedTuple):
    dsn: Dsn
    """For a role that can read everything, and change nothing."""
    tree: ScratchTree | None = None
    """The server's files, if they are those of history. A diff then reads only the pages that differ."""
    next_transaction: int = 0
    """At the last checkpoint. Recovery has visited every page that this transaction or a later one wrote."""


@contextlib.contextmanager
def database_at(history: History, name: str, version: int) -> Iterator[PastDatabase | None]:
    """Yields None if the tree of that version has no such database."""
    with contextlib.ExitStack() as held:
        held.enter_context(history.connection.pinning(history.branch.workspace_id, version))
        if not (definition := catalog.definitions(history, spell(version)).get(name)):
            yield None
        elif definition.attached:
            yield held.enter_context(_loaded(history, name, version))
        else:
            yield held.enter_context(_recovered(history, name, version, definition.postgresql))


@contextlib.contextmanager
def databases_to_compare(history: History, name: str, old: int, new: int) -> Iterator[list[PastDatabase | None]]:
    """As database_at() for each version, but both may lack rows that they have in common."""
    with contextlib.ExitStack() as held:
        versions, connection = (old, new), history.connection
        found = [catalog.definitions(history, spell(version)).get(name) for version in versions]
        if not all(each and each.attached for each in found):
            yield [held.enter_context(database_at(history, name, version)) for version in versions]
            return
        for version in versions:
            held.enter_context(connection.pinning(history.branch.workspace_id, version))
        snapshotter = Snapshotter(WorkspaceHandle(connection, history.branch))
        sides = (snapshotter.attached(snapshotter.view(version))[name] for version in versions)
        servers = held.enter_context(snapshot_server.loaded_to_compare(snapshotter, *sides))
        yield [PastDatabase(server.reader(connection, name, name)) for server in servers]


@contextlib.contextmanager
def _loaded(history: History, name: str, version: int) -> Iterator[PastDatabase]:
    snapshotter = Snapshotter(WorkspaceHandle(history.connection, history.branch))
    with snapshot_server.loaded(snapshotter, snapshotter.attached(snapshotter.view(version))[name], name) as server:
        yield PastDatabase(server.reader(history.connection, name, name))


@contextlib.contextmanager
def _recovered(history: History, name: str, version: int, major: int) -> Iterator[PastDatabase]:
    connection, workspace, view = history.connection, history.branch.workspace_id, history.view(spell(version))
    path = f"{databases.directory_of(name)}/{databases.DATA}".encode()
    if not (top := connection.call(Trees(connection.database, workspace).find_all(view, [path])).get(path)):
        raise PgfsError(f"Database {name} has no data at {spell(version)}.", "try another ref")
    connection.call(require_whole(connection.database, workspace, name, version))
    with _file_of_pages(history) as pages, scratch_server(major) as server:
        tree = ScratchTree(connection, workspace, view, top, pages)
        tree.entries(tree.root).pop(b"postmaster.pid", None)  # it names the present's server
        if not ((control := tree.find(wal.CONTROL_FILE)) and control.size):
            raise PgfsError(f"Database {name} has no control file at {spell(version)}.", "try another ref")
        following = wal.next_transaction(tree.read(control, 0, control.size))
        mount = ScratchMount(tree)
        try:
            mount.mount(server.data)
            server.start()
            tree.is_recovering = False
            yield PastDatabase(server.reader(connection, name, name), tree, following)
        except PgfsError as error:
            raise mount.failure or error from None


def _file_of_pages(history: History) -> BinaryIO:
    """An encrypted workspace's content stays off the disk."""
    connection = history.connection
    if connection.call(keyring.cipher(connection.database, history.branch.workspace_id)).is_encrypted:
        return open(os.memfd_create("pgfs-db"), "r+b", buffering=0)
    return tempfile.TemporaryFile(dir=config.private_directory("db"), buffering=0)
