"""Mounts or unmounts all of this user's mounts at once, as after a reboot and before one."""

import contextlib
import time
from functools import partial

from pgfs.api import discovery
from pgfs.api.connection import ServerConnection, chosen_dsn, remembered_dsn
from pgfs.api.mounts import encryption_keys, idle_mounts, mounting, unmounting
from pgfs.daemon import mount_table, registry
from pgfs.daemon.commit import last_head
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UnavailableError, of_system
from pgfs.model import paths
from pgfs.model.dsn import Dsn
from pgfs.model.mounts import MountOutcome
from pgfs.store.private_server.server import PrivateServer
from pgfs.transfer import stray_files

_PAUSE_SECONDS = 1


def mount_all(*, dsn: str | None = None, wait: float = 0) -> list[MountOutcome]:
    """Mounts again every directory that the user has not unmounted. If one fails, that is reported and the rest go on.

    Each mount uses its own server: `dsn` only supplies the password for the server that it names. A server that does
    not answer is tried again for `wait` seconds, after the other mounts are back.
    """
    discovery.require_outside_run("mount")
    registry.require_known()
    given, deadline = chosen_dsn(dsn), time.monotonic() + wait
    if PrivateServer().exists():
        with contextlib.suppress(PgfsError):  # each mount that needs it reports why
            PrivateServer().start()
    idle_mounts.remove()
    pending, outcomes = wanted(), dict[str, MountOutcome | None]()
    while pending:
        unanswered = []
        for record in pending:
            try:
                outcomes[record.key] = _bring_back(record, given)
            except (PgfsError, OSError) as error:
                outcomes[record.key] = _failure(record, error)
                unanswered += [record] * isinstance(error, UnavailableError)
        pending = unanswered if time.monotonic() < deadline else []
        if pending:
            time.sleep(_PAUSE_SECONDS)
    return list(filter(None, outcomes.values()))


def unmount_all(*, force: bool = False, dsn: str | None = None) -> list[MountOutcome]:
    """Commits and unmounts every mount, so that mount_all() brings it back. One failure does not stop the rest."""
    discovery.require_outside_run("unmount everything")
    registry.require_known()
    given, outcomes = chosen_dsn(dsn), []
    keys = {mounted.key for mounted in mount_table.table()}
    for record in registry.records():
        if record.key in keys:
            try:
                server = remembered_dsn(record.server, given)
                left = unmounting.unmount_record(record, force, server.reveal() if server else None).spooled_operations
                outcomes.append(_outcome(record)("unmounted", spooled_operations=left))
            except (PgfsError, OSError) as error:
                outcomes.append(_failure(record, error))
    return outcomes


def wanted() -> list[Record]:
    """The mounts that mount_all() brings back."""
    return [record for record in registry.records() if record.wanted]


def _bring_back(listed: Record, given: Dsn | None) -> MountOutcome | None:
    """None if the user has unmounted the directory since it was listed."""
    with registry.turn_at(listed.path):
        record = registry.read(listed.key)
        if not (record and record.wanted):
            return None
        if daemon := Daemon.reach(record):
            return _outcome(record)("running", daemon.upgraded().description.pid)
        with ServerConnection(remembered_dsn(record.server, given)) as connection:
            encryption_keys.use_remembered_key(connection, record.branch)
            started = mounting.mount_record(record, connection)
            warnings = connection.call(last_head.warnings(connection.database, record))
            warnings += stray_files.warnings(record.path, started.strays)
            return _outcome(record)("mounted", started.pid, warnings=warnings)


def _outcome(record: Record) -> partial[MountOutcome]:
    at = None if record.at is None else str(record.at)
    return partial(
        MountOutcome, record.spelled_path, record.branch.workspace, record.branch.name, at, not record.writes
    )


def _failure(record: Record, error: PgfsError | OSError) -> MountOutcome:
    failure = error if isinstance(error, PgfsError) else of_system(error)
    return _outcome(record)("failed", cause=paths.storable(failure.cause), hint=paths.storable(failure.hint))
