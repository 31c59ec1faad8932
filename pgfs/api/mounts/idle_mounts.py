"""Removes the private mounts under PGFS_HOME that nothing needs any more."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from pgfs.api import discovery
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError
from pgfs.model.sandboxes import Process
from pgfs.store.locks import try_lock


def remove(only: Callable[[Record], bool] | None = None) -> None:
    """Removes the private mounts that no run uses and that have no sandboxed process and no service.

    That includes the mounts of runs that were killed. Writes that cannot be committed now wait in the spool.
    Without `only`, which selects some of them, those that keep a database's URL working stay too.
    """
    for record in registry.records():
        if record.private and (not only or only(record)):
            with contextlib.suppress(PgfsError), registry.turn_at(record.path):
                if (lock := try_lock(users_lock(record.path))) is not None:
                    os.close(lock)
                    if not _is_in_use(record, despite_databases=bool(only)):
                        _remove(record)


def _is_in_use(record: Record, despite_databases: bool) -> bool:
    if not ((daemon := Daemon.reach(record)) and daemon.description.has_sandbox):
        return False
    if not despite_databases:
        return True
    return any(each.pid and not each.is_server for each in daemon.ask(protocol.ListProcesses(), list[Process]))


def _remove(record: Record) -> None:
    from pgfs.api.mounts.unmounting import unmount_record

    discovery.require_outside_run("unmount")
    if mount_table.at(record.path) or Daemon.reach(record):
        unmount_record(record, force=True, dsn=None)
    registry.forget(record.key)
    if record.at is not None:  # nobody else has its place
        users_lock(record.path).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        record.path.rmdir()


def users_lock(place: Path) -> Path:
    return place.with_name(f"{place.name}.lock")
