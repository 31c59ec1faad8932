"""Erases a path or a secret from all of a workspace's history, and from this machine's copies of it."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pgfs.api import discovery, policy_checks, read_checks
from pgfs.api.edits import lease_delegation
from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.errors import PgfsError, UsageError
from pgfs.model.edits import Loan
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike
from pgfs.model.programs import OpenFile
from pgfs.model.progress import Show, unseen
from pgfs.model.purges import Purge, Remnant
from pgfs.store import workspaces
from pgfs.store.content import cache_files, keyring
from pgfs.store.log import writers
from pgfs.upkeep.purge import purger
from pgfs.upkeep.purge.secret import Secret

_PATIENCE_SECONDS = 300


def purge(
    workspace: WorkspaceHandle,
    path: PathLike | None = None,
    *,
    matching: bytes | str | None = None,
    dry_run: bool = False,
    progress: Show = unseen,
) -> Purge:
    """Erases every file that was ever at a path, or overwrites a secret, in every version of every branch.

    It cannot be undone, and does not ask for confirmation. The result lists where copies may remain.
    """
    target = _target(workspace, path, matching)
    policy_checks.require(workspace, "erase", "purge")
    if matching is not None:  # its report would confirm a guess
        read_checks.require_all(workspace.connection, workspace.branch, workspace.caller, "purge a secret")
    call, database, branch = workspace.connection.call, workspace.connection.database, workspace.branch
    call(keyring.unlocked(database, branch.workspace_id))
    request = purger.PurgeRequest(target, workspace.caller().actor, progress)
    workspace.flush()
    if dry_run:
        request.writers = _writers(workspace)
        return call(purger.purge(database, branch, request))[0]
    with _holding_branches(workspace, progress) as (request.loans, request.progress):
        request.writers = _writers(workspace)
        report, transaction = call(purger.purge(database, branch, request))
    report.remnants += _clear_this_machine(workspace, target)
    report.remnants += call(purger.clear_objects(database, branch.workspace_id, progress))
    report.complete = all(remnant.kind != "objects" for remnant in report.remnants)
    progress("rewriting the tables")
    report.remnants += call(purger.clear_dead_rows(database, transaction))
    return report


def _target(workspace: WorkspaceHandle, path: PathLike | None, matching: bytes | str | None) -> str | Secret:
    if matching is not None and path is None:
        return Secret(os.fsencode(matching) if isinstance(matching, str) else bytes(matching))
    if matching is not None or not path:
        raise UsageError("purge takes either a path or a secret.", "pgfs purge PATH, or pgfs purge --matching -")
    if (spelled := workspace.path(path)) == "/":
        raise UsageError("That path is the whole tree.", "pgfs delete workspace NAME removes all of it")
    return spelled


def _writers(workspace: WorkspaceHandle) -> list[tuple[int, Caller]]:
    """The inode and the writer of each file that is open for writing on this machine."""
    key = workspace.branch.workspace_key
    daemons = discovery.daemons(lambda record: record.branch.workspace_key == key and record.writes)

    def ask() -> list[tuple[int, Caller]]:
        files = (daemon.ask_if_running(protocol.ListOpenFiles(only_here=True), list[OpenFile]) for daemon in daemons)
        return [(file.inode, file.caller) for each in files for file in each or () if file.writes]

    if not ask():
        return []
    time.sleep(lease_delegation.CLOSING_SECONDS)
    return ask()


@contextmanager
def _holding_branches(workspace: WorkspaceHandle, progress: Show) -> Iterator[tuple[dict[int, Loan], Show]]:
    """Makes all writers wait for as long as the purge makes progress. Each mount drops its caches before they go on."""
    call, database = workspace.connection.call, workspace.connection.database
    lent: dict[int, Loan] = {}
    heartbeats: list[Callable[[], None]] = []
    progressed = time.monotonic()

    def note(text: str) -> None:
        nonlocal progressed
        progressed = time.monotonic()
        progress(text)

    def send_heartbeats() -> None:
        for heartbeat in list(heartbeats):
            heartbeat()

    with (
        lease_delegation.sending_heartbeats(send_heartbeats, lambda: progressed + _PATIENCE_SECONDS),
        ExitStack() as held,
    ):
        for branch in call(workspaces.living_branches(database, workspace.branch.workspace_id)):
            note(f"holding {branch.name}")
            lent[branch.id], heartbeat = held.enter_context(
                lease_delegation.borrowed(workspace.for_branch(branch), "purge", protocol.Borrow(purges=True), [])
            )
            heartbeats.append(heartbeat)
        yield lent, note


def _clear_this_machine(workspace: WorkspaceHandle, target: str | Secret) -> list[Remnant]:
    """Purges mounts of the past, spools that were set aside, the disk cache and the daemons' logs."""
    key, remnants = workspace.branch.workspace_key, []
    writers.erase_kept_spools(workspace.branch)
    try:
        cache_files.drop(key)
    except OSError as error:
        remnants.append(
            Remnant(
                "machines", f"The disk cache could not be cleared: {error.strerror}.", f"remove {cache_files.top()}"
            )
        )
    for record in (record for record in registry.records() if record.branch.workspace_key == key):
        try:
            if record.at is not None and (daemon := Daemon.reach(record)):
                daemon.ask_if_running(protocol.Forget(), type(None))
        except PgfsError as error:
            remnants.append(
                Remnant("machines", f"The mount at {record.path} may still have it cached. {error.cause}", "unmount it")
            )
        if isinstance(target, Secret) and record.log.exists():
            with record.log.open("r+b") as log:  # in place, since the daemon has it open
                if target.is_in(text := log.read()):
                    log.seek(0)
                    log.write(target.masked(text))
    return remnants
