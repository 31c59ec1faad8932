"""Finds trees and branches by name, on connections that a whole process shares and nobody has to close."""

import errno
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pgfs import config
from pgfs.api import discovery, handle, identity
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.reading.browsing import Browser
from pgfs.errors import PgfsError, path_error
from pgfs.model.branches import Branch
from pgfs.model.paths import PathLike
from pgfs.store import workspaces
from pgfs.store.content import keyring, keys
from pgfs.store.pg.database import is_unknown_name

_lock = threading.Lock()
_open: dict[tuple[object, ...], ServerConnection] = {}
_turns: dict[str, threading.RLock] = {}
_inherited: list[ServerConnection] = []
"""A forked child must neither use nor close its parent's connections, so it keeps them from being collected."""


def connection(dsn: str | None, key_file: PathLike | None) -> ServerConnection:
    """To the server that pgfs.open(name=..., dsn=dsn) would use now. Its sockets close when they have been idle."""
    identity.forbid_in_sandbox("name a workspace or a server")
    new, file = handle.server_here(os.curdir, dsn), None if key_file is None else keys.file_named(key_file)
    key = (config.home(), new.server, dsn or os.environ.get("PGFS_DSN"), file)
    with _lock:
        if key not in _open:
            if file:
                keyring.use(new.database, keys.read(file))
            _open[key] = new
        return _open[key]


def workspace_names(server: ServerConnection) -> list[str]:
    return [] if server.is_uncreated else [each.name for each in server.call(workspaces.summaries(server.database))]


def browse(server: ServerConnection, workspace: str, ref: str) -> Browser:
    """An unknown workspace or ref is reported like a missing directory."""
    with _unknown_as_missing(server):
        main = handle.find(server, workspace)
        return Browser(History(server, main, discovery.tree_path, partial(identity.caller, main)), ref)


def branch_to_change(server: ServerConnection, workspace: str, name: str) -> WorkspaceHandle:
    with _unknown_as_missing(server):
        main = handle.find(server, workspace)
    for branch in server.call(workspaces.living_branches(server.database, main.workspace_id)):
        if branch.name == name:
            return WorkspaceHandle(server, branch, handle.writing_daemon(branch))
    raise path_error(
        errno.EROFS,
        f'"{name}" is not a branch of {workspace}, and only a branch can be changed.',
        f"make a branch of that tree with {shlex.join(['pgfs', '-w', workspace, 'fork', 'NAME', '--at', name])}",
    )


def turn(branch: Branch) -> threading.RLock:
    """Held during a commit. Without it, threads would poll for the lease, and draft their edits twice."""
    return _turns.setdefault(branch.key, threading.RLock())


@contextmanager
def _unknown_as_missing(server: ServerConnection) -> Iterator[None]:
    try:
        yield
    except PgfsError as error:
        if is_unknown_name(error) or server.is_uncreated:
            raise path_error(errno.ENOENT, error.cause, error.hint) from None
        raise


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_open.values())
    _open.clear()
    _turns.clear()


os.register_at_fork(after_in_child=_start_afresh)
