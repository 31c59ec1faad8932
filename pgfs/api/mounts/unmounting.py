"""Ends one mount, whether its daemon is running, stuck or dead."""

import os
import signal

from pgfs.api import discovery
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import find_again
from pgfs.daemon import mount_table
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon, Unresponsive
from pgfs.daemon.registry import Record
from pgfs.model.mounts import Backlog, Unmounting
from pgfs.store.log import writers


def unmount_record(record: Record, force: bool, dsn: str | None) -> Unmounting:
    """Unmounts, but leaves the record as it is, so that `mount --all` may bring the mount back."""
    try:
        daemon = Daemon.reach(record)
    except Unresponsive as stuck:
        if not (force and stuck.pid):
            raise
        os.kill(stuck.pid, signal.SIGKILL)  # safe, since every acknowledged write is in the spool
        daemon = Daemon.reach(record)
    if daemon:
        left = daemon.ask(protocol.Unmount(force), Backlog)
        return Unmounting(record.spelled_path, left.operations, left.rescue_branch)
    if (mounted := mount_table.at(record.path)) and mounted.key == record.key:
        mount_table.clear_stale(mounted)
    if record.writes:
        with ServerConnection(discovery.dsn_of(record, None, dsn)) as connection:
            branch = find_again(connection, record.branch, record.path)
            connection.call(writers.free(connection.database, branch))
    return Unmounting(record.spelled_path, 0, None)
