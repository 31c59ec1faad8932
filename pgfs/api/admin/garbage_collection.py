"""Runs gc, and shows and sets the retention that decides what gc keeps."""

import contextlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pgfs.api import discovery, policy_checks
from pgfs.api.branches import deletion
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import catch_up
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.errors import PgfsError, UsageError
from pgfs.model.branches import Branch
from pgfs.model.progress import Show, unseen
from pgfs.model.retention import WINDOWS, Collection, InUse, Retention
from pgfs.store import vacuum
from pgfs.upkeep import retention as stored
from pgfs.upkeep.gc.ages import Trust
from pgfs.upkeep.gc.collector import Collector, GcRequest
from pgfs.util import durations

Duration = str | float
"""Such as "7d", or seconds."""


def retention(workspace: WorkspaceHandle) -> Retention:
    """How long history is kept, in seconds."""
    return workspace.connection.call(stored.load(workspace.connection.database, workspace.branch.workspace_id))


def set_retention(
    workspace: WorkspaceHandle,
    /,
    *,
    paths: Mapping[str, Duration | None] | None = None,
    reset: bool = False,
    **windows: Duration,
) -> Retention:
    """Changes the fields of Retention that are named. `paths` sets the rule for each glob, or removes it with None."""
    if unknown := sorted(windows.keys() - {*WINDOWS, "journal", "every"}):
        raise UsageError(f'A retention has no "{unknown[0]}".', f"it has {', '.join(WINDOWS)}, journal and every")
    old = Retention() if reset else retention(workspace)
    rules = dict(old.paths)
    for glob, duration in (paths or {}).items():
        if rules.pop(glob, None) is None and duration is None:
            raise UsageError(f"There is no rule for {glob!r}.", "pgfs retention lists them")
        rules |= {} if duration is None else {glob: _seconds(duration)}
    lengths = {name: _seconds(duration, may_be_off=name == "every") for name, duration in windows.items()}
    new = replace(old, paths=rules, **lengths)
    stored.validate(new)
    policy_checks.require(workspace, "set-policy", "change the retention")
    workspace.connection.call(stored.save(workspace.connection.database, workspace.branch.workspace_id, new))
    policy_checks.reload_mounts(workspace.branch)
    return new


def gc(
    workspace: WorkspaceHandle,
    *,
    keep: Duration | None = None,
    paths: Sequence[str] = (),
    dry_run: bool = False,
    compact: bool = False,
    trust_clock: bool = False,
    progress: Show = unseen,
) -> Collection:
    """Thins the history of all branches. Heads, named savepoints and mounted trees always stay.

    `keep` replaces every period of the retention. With `paths`, only the old content of files that match those globs is
    thinned. `compact` also rewrites large tables to return their space to the disk; everything that uses them waits
    meanwhile. `trust_clock` lets history age across a jump of the clock of over 90 days, and lets restored history age
    by its original dates.
    """
    request = GcRequest(retention(workspace), workspace.caller().actor, dry_run, progress=progress)
    request.trust = Trust(is_asked=True, is_told=trust_clock)
    seconds = None if keep is None else _seconds(keep)
    globs = [paths] if isinstance(paths, str) else paths
    for glob in globs:
        stored.require_glob(glob)
    if globs and seconds is None:
        raise UsageError("--path needs --keep.", "say how much to keep of those files, as in --keep 1d")
    if seconds is not None and globs:
        request.retention = replace(request.retention, paths=dict.fromkeys(globs, seconds))
        request.thins_trees = request.spares_automatic = False
        request.tracked = None
    elif seconds is not None:
        request.retention = replace(request.retention, paths={}, **dict.fromkeys(WINDOWS, seconds))
    if not dry_run:
        policy_checks.require(workspace, "erase", "run gc")
    connection, branch = workspace.connection, workspace.branch
    if request.thins_trees and not dry_run:
        connection.call(stored.claim_run(connection.database, branch.workspace_id))
    return _collect(connection, branch, request, compact)


def gc_deleted(
    connection: ServerConnection, branch: Branch, keep: Duration | None, dry_run: bool, trust_clock: bool = False
) -> Collection:
    """gc for a deleted workspace, which is erased whole once its retention has run out."""
    window = None if keep is None else _seconds(keep)
    report, freed = Collection(dry_run), deletion.reclaimable(connection, branch)
    deletion.erase_expired(connection, report, Trust(is_asked=True, is_told=trust_clock), branch, window)
    if report.workspaces and not dry_run:
        with contextlib.suppress(PgfsError):  # an admin's token was erased with the workspace
            _reclaim(connection, report, compact=False, freed=freed)
    return report


def on_schedule(connection: ServerConnection, branch: Branch) -> Collection:
    """The gc that a mount starts by itself."""
    rules = connection.call(stored.load(connection.database, branch.workspace_id))
    return _collect(connection, branch, GcRequest(rules, None), compact=False)


def _collect(connection: ServerConnection, branch: Branch, request: GcRequest, compact: bool) -> Collection:
    catch_up(connection, branch.workspace_id)
    request.holdings = lambda: _in_use(branch)
    if request.tracked:
        records = [record for record in registry.records() if record.branch.workspace_key == branch.workspace_key]
        request.tracked.add_enclosing(record.path for record in records)
    collector = Collector(connection.database, branch.workspace_id, request)
    connection.call(collector.run())
    report = collector.report
    if request.thins_trees:
        deletion.erase_expired(connection, report, request.trust._replace(is_told=False))
    if not request.dry_run:
        request.progress("returning free space to the disk")
        _reclaim(connection, report, compact)
        with contextlib.suppress(PgfsError):
            policy_checks.reload_mounts(branch)  # the workspace may be below its quota again
    return report


def _reclaim(connection: ServerConnection, report: Collection, compact: bool, freed: int = 0) -> None:
    has_removed = report.rows or report.chunks or report.steps or report.workspaces or report.moved
    disk, is_short = connection.database.disk, vacuum.is_short_of_room(connection.database)
    if not (has_removed or compact or is_short):
        return
    before = disk.database_bytes() if disk else 0
    left = connection.call(vacuum.reclaim(connection.database, compact, freed=freed + report.bytes + report.moved))
    report.returned = max(before - disk.database_bytes(), 0) if disk else 0
    if left and disk and (compact or is_short):
        report.notes.append(
            "Some tables could not shrink. If a backup or another long query is running, run pgfs gc again after it."
        )
    elif left:
        report.notes.append(
            "PostgreSQL will reuse the room. To shrink its files too, the database's owner runs pgfs gc --compact."
        )


def _in_use(branch: Branch) -> InUse:
    """The versions and the inodes that this machine's mounts still use, which gc must keep."""
    found = InUse()
    for daemon in discovery.daemons(lambda record: record.branch.workspace_key == branch.workspace_key):
        own = daemon.ask_if_running(protocol.ListHoldings(), InUse)
        if own is None:
            continue
        found.versions.extend(own.versions)
        found.inodes.extend(own.inodes)
        found.members.extend(filter(None, [daemon.description.member]))
    return found


def _seconds(duration: Duration, may_be_off: bool = False) -> float:
    if not isinstance(duration, str):
        if not 0 <= duration <= durations.LONGEST:
            raise UsageError(f"{duration!r} seconds is not a time to keep history for.", "give from 0 to 100 years")
        return duration
    if duration.strip().lower() != "off":
        return durations.seconds(duration)
    if not may_be_off:  # it could mean "never thin" as well as "keep nothing"
        raise UsageError('"off" is not a time to keep history for.', "write 0s to keep none, or 36500d to keep all")
    return 0.0
