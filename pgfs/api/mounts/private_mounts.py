"""Provides a mount of a branch for a run.

A branch that is not mounted gets a private mount under PGFS_HOME, which lasts until its last run ends.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from pgfs import config
from pgfs.api import discovery
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import writing_daemon
from pgfs.api.mounts import idle_mounts
from pgfs.daemon import early_daemon, mount_table, registry
from pgfs.daemon.control.client import lock_holder
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.branches import Branch


@contextlib.contextmanager
def borrowed(
    connection: ServerConnection, branch: Branch, options: tuple[str, ...], at: int | None = None
) -> Iterator[Path]:
    """Yields a directory that shows the branch, or the version `at`. `options` apply only if a mount has to be made."""
    place = config.private_directory("runs") / (branch.key if at is None else f"{branch.key}-{os.getpid()}-{at}")
    with contextlib.ExitStack() as held:
        held.callback(idle_mounts.remove)
        with registry.turn_at(place):
            users = os.open(idle_mounts.users_lock(place), os.O_RDWR | os.O_CREAT, 0o600)
            held.callback(os.close, users)
            fcntl.flock(users, fcntl.LOCK_SH)
            daemon = writing_daemon(branch) if at is None else None
            path = _where_visible(daemon.record if daemon else _mount(connection, branch, place, options, at))
            # Keeps the mount busy. The run's own processes would not, since they are in another mount namespace.
            held.callback(os.close, os.open(path, os.O_PATH))
        yield path


def expecting(sibling: Branch, name: str) -> contextlib.AbstractContextManager[None]:
    """Starts a daemon early, unless the workspace's branch of this name seems to be mounted."""
    is_mounted = any(
        (record.branch.workspace_key, record.branch.name) == (sibling.workspace_key, name) and lock_holder(record)
        for record in registry.records()
    )
    if is_mounted:
        early_daemon.discard()
        return contextlib.nullcontext()
    return early_daemon.started(config.home() / "runs")


def _mount(
    connection: ServerConnection, branch: Branch, place: Path, options: tuple[str, ...], at: int | None
) -> Record:
    from pgfs.api.mounts import mounting

    limits = config.Limits.from_environment()
    record = Record(paths.from_disk(place), branch, connection.server, at, options, limits, private=True)
    mounting.mount_record(record, connection)
    return record


def _where_visible(record: Record) -> Path:
    for mounted in mount_table.uppermost():
        if mounted.key == record.key and mounted.root == "/":
            return mounted.path
    discovery.require_outside_run(f"reach {record.branch}")
    raise PgfsError(
        f"{record.branch} is mounted at {record.path}, but not in this mount namespace.",
        "run the command where it was mounted",
    )
