"""Connects coding agents to pgfs, through the hooks in their settings."""

import contextlib
import sys
from pathlib import Path
from shlex import quote

import msgspec

from pgfs import config
from pgfs.agents import hook_health, installation, launcher, user_files, vendors
from pgfs.agents.hook_sites import HookSite
from pgfs.agents.vendors import VENDORS, Vendor
from pgfs.api import discovery, identity
from pgfs.api.discovery import Location
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.model import paths
from pgfs.model.hooks import Hooks, HooksChange
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike
from pgfs.store.locks import locked


def install(
    agent: str,
    directory: PathLike = ".",
    *,
    user: bool = False,
    project: bool = False,
    worktrees: bool | None = None,
    dry_run: bool = False,
) -> HooksChange:
    """Installs the hooks in the user's own settings, or with `project` in those of the mount that the directory is in.

    It can be repeated. `worktrees` makes Claude Code use forks as its worktrees; by default that choice stays as it
    was. Those hooks always go into the project, since in the user's settings they would affect every repository.
    """
    vendor, path = vendors.named(agent), discovery.absolute(directory)
    _require_one_scope(user, project)
    if worktrees and vendor.name != "claude":
        raise UsageError(f"{vendor.title} has no hooks for worktrees.", "leave out --worktrees")
    if worktrees and user:
        raise UsageError(
            "With --user, --worktrees would break the worktrees of projects outside pgfs.",
            "run pgfs hooks install claude --worktrees in each mount",
        )
    own, (found, problem) = _user_site(vendor), _project_site(vendor, path)
    drops_worktrees = worktrees is False and not user and found and not problem and _has_worktrees(found)
    shared = _writable_site(vendor, path) if project or worktrees or drops_worktrees else None
    done = []
    with _hooks_lock(dry_run):
        if shared:
            done.append(installation.install(shared, worktrees, shared.root, dry_run))
        if not project:
            done.append(installation.install(own, None, None if problem else path, dry_run))
    notes = _warnings(None if project else own)
    if shared and project and not own.entries():
        notes.append(
            f"A rollback can remove these hooks, and {vendor.title} may miss them when it starts in a subdirectory. "
            f"Neither happens to those in your own settings: {own.command('install')}"
        )
    elif not shared and found and not problem and _is_installed(found) and not _has_worktrees(found):
        notes.append(f"Unless your team commits {found.file}, it no longer needs hooks: {found.command('uninstall')}")
    return _joined(done, notes)


def uninstall(
    agent: str, directory: PathLike = ".", *, user: bool = False, project: bool = False, dry_run: bool = False
) -> HooksChange:
    """Removes the hooks from the user's settings and from the directory's project, or from only one of them.

    The settings become as they were before the install, except for the user's own changes since.
    """
    vendor, path = vendors.named(agent), discovery.absolute(directory)
    _require_one_scope(user, project)
    own, (shared, problem) = _user_site(vendor), (None, None) if user else _project_site(vendor, path)
    if problem and shared and shared.receipt():
        raise problem
    if project:
        sites = [_writable_site(vendor, path) if discovery.locate(path) else shared or _plain_site(vendor, path)]
    else:
        is_reachable = shared and not problem and _is_writable(path)
        sites = [shared, own] if shared and is_reachable and _is_installed(shared) else [own]
    if not dry_run and (caller := identity.caller()).is_agent:
        for site in filter(_is_installed, sites):
            _require_right(caller, site, path)
    with _hooks_lock(dry_run):
        done = [installation.uninstall(site, dry_run) for site in sites]
    return _joined(done, [])


def status(
    agent: str | None = None, directory: PathLike = ".", *, user: bool = False, project: bool = False
) -> list[Hooks]:
    """The hooks that an agent would run in the directory: the project's, if it has any, and the user's own."""
    _require_one_scope(user, project)
    path, reports = discovery.absolute(directory), []
    for vendor in VENDORS if agent is None else (vendors.named(agent),):
        own, (shared, problem) = _user_site(vendor), _project_site(vendor, path)
        if problem:
            reports += [hook_health.unseen(shared, problem.cause, problem.hint)] if shared else []
            reports.append(hook_health.examine(own, None))
        elif shared and _has_worktrees(shared) and not is_mounted(path):
            reports += [hook_health.unmounted_worktrees(shared), hook_health.examine(own, path)]
        else:
            reports += hook_health.judge(own, shared or (_plain_site(vendor, path) if project else None), path)
    shared_ones = [report for report in reports if report.mount and (project or report.state != "absent")]
    return shared_ones * (not user) + [report for report in reports if not report.mount and not project]


def is_mounted(directory: PathLike) -> bool:
    return mount_table.containing(discovery.absolute(directory)) is not None


def for_status(records: list[Record], answering: list[Record], location: Location | None) -> list[Hooks]:
    """The hooks that are or were installed for these mounts or for the user. Only `answering` mounts are read."""
    here = location.directory if location and location.record.key in {record.key for record in answering} else None
    reports = []
    for vendor in VENDORS:
        own = _user_site(vendor)
        for record in records:
            site = _mount_site(vendor, record, record.path)
            if record in answering:
                directory = here if here and here.is_relative_to(record.path) else record.path
                reports.append(hook_health.judge(own, site, directory)[0])
            elif site.receipt():
                reports.append(hook_health.unseen(site, f"{record.path} cannot be read now.", site.command("status")))
        reports.append(hook_health.examine(own, here))
    return sorted((report for report in reports if report.state != "absent"), key=lambda report: not report.mount)


def clean_up(record: Record, dry_run: bool) -> list[HooksChange]:
    """For an eject: removes the project's hooks unless they are committed, and the user's with the last mount."""
    done = []
    for vendor in VENDORS:
        for site in (_mount_site(vendor, record, record.path), _user_site(vendor)):
            try:
                if _is_installed(site):
                    with _hooks_lock(dry_run):
                        done.append(
                            _clean_up_project(site, dry_run) if site.root else _clean_up_user(site, record, dry_run)
                        )
            except PgfsError as error:  # the files are in place, so the eject has succeeded
                done.append(_left(site, dry_run, f"{error.cause} Afterwards: {site.command('uninstall')}"))
    return [_joined([each], []) for each in done if each.changes or each.notes]


def _clean_up_project(site: HookSite, dry_run: bool) -> HooksChange:
    kept = installation.committed(site)
    done = installation.uninstall(site, dry_run, kept)
    if kept and site.entries():
        done.notes.append(f"The hooks in {site.file} stay, since they are committed: {site.command('uninstall')}")
    return done


def _clean_up_user(site: HookSite, ejected: Record, dry_run: bool) -> HooksChange:
    registry.require_known()
    others = [record for record in registry.records() if record.key != ejected.key and record.at is None]
    is_for_another_home = any(
        group not in site.vendor.entries(False).values() for groups in site.entries().values() for group in groups
    )
    if is_for_another_home:
        return _left(site, dry_run)
    if others:
        return _left(site, dry_run, f"The hooks in {site.file} stay, since {others[0].path} needs them.")
    if identity.caller().is_agent:
        return _left(site, dry_run, f"No mount needs the hooks in {site.file} now: {site.command('uninstall')}")
    done = installation.uninstall(site, dry_run)
    if done.changes:
        done.notes.append(f"No other mount needs {site.vendor.title}'s hooks. For the next: {site.command('install')}")
    return done


def _left(site: HookSite, dry_run: bool, *notes: str) -> HooksChange:
    return HooksChange(site.vendor.name, paths.storable(str(site.file)), [], dry_run, list(notes))


def _joined(done: list[HooksChange], notes: list[str]) -> HooksChange:
    changes = dict.fromkeys(change for each in done for change in each.changes)
    said = dict.fromkeys([*(note for each in done for note in each.notes), *notes])
    return msgspec.structs.replace(done[0], changes=list(changes), notes=list(map(paths.storable, said)))


def _require_one_scope(user: bool, project: bool) -> None:
    if user and project:
        raise UsageError("--user and --project exclude each other.", "give one of them, or neither")


def _require_right(caller: Caller, site: HookSite, path: Path) -> None:
    """Refuses an agent that may not uninstall these hooks, since without them its calls would escape the policy.

    A mount's policy can allow that only for the mount's own hooks, never for the user's.
    """
    from pgfs.api import policy_checks
    from pgfs.api.handle import WorkspaceHandle

    if is_in_mount := is_mounted(path):
        with WorkspaceHandle.open(path) as workspace:
            policy_checks.require(workspace, "set-policy", "uninstall the hooks", "read")
    if not (site.root and is_in_mount):
        raise RefusedError(
            f"{caller.actor} may not uninstall the hooks in {site.file}: it is an agent.", "ask a person to do it"
        )


def _is_writable(path: Path) -> bool:
    return not (location := discovery.locate(path)) or location.record.writes


def _is_installed(site: HookSite) -> bool:
    return bool(site.receipt() or site.entries())


def _has_worktrees(site: HookSite) -> bool:
    return bool((receipt := site.receipt()) and receipt.worktrees) or "WorktreeCreate" in site.entries()


def _project_site(vendor: Vendor, path: Path) -> tuple[HookSite | None, PgfsError | None]:
    """The mount's settings, or else the nearest that have hooks, as in an ejected project.

    The second result is the error that keeps them from being read, if any.
    """
    site = None
    try:
        if location := discovery.locate(path):
            site = _mount_site(vendor, location.record, location.top)
            _require_answering(location)
        else:
            roots = [root for root in reversed(vendors.repository_path(path)) if root != user_files.real(Path.home())]
            site = next((each for root in roots if (each := _plain_site(vendor, root)).entries()), None)
    except PgfsError as error:
        return site, error
    return None if site and user_files.real(site.file) == user_files.real(vendor.file(None)) else site, None


def _mount_site(vendor: Vendor, record: Record, top: Path) -> HookSite:
    """The receipt names the workspace, since the directory may later show another that never had these hooks."""
    return HookSite(vendor, top, record.directory / f"hooks-{vendor.name}-{record.branch.workspace_uuid}.json")


def _user_site(vendor: Vendor) -> HookSite:
    return _plain_site(vendor, None)


def _plain_site(vendor: Vendor, root: Path | None) -> HookSite:
    return HookSite(vendor, root, config.home() / "hooks" / f"{vendor.name}-{registry.key_of(vendor.file(root))}.json")


def _writable_site(vendor: Vendor, path: Path) -> HookSite:
    if not (location := discovery.locate(path)):
        raise discovery.not_in_a_mount(path, "change into one; only --project and --worktrees need that")
    if not location.record.writes:
        raise PgfsError(f"{location.top} is read-only.", "change into a mount that writes a branch")
    _require_answering(location)
    return _mount_site(vendor, location.record, location.top)


def _require_answering(location: Location) -> None:
    if not (daemon := Daemon.reach(location.record)):
        raise PgfsError(f"No daemon serves {location.top}.", f"pgfs mount {quote(str(location.top))}")
    if (backlog := daemon.description.backlog) and backlog.problem:
        raise PgfsError(backlog.problem, backlog.hint or "pgfs status")


def _hooks_lock(dry_run: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if dry_run else locked(config.private_directory("hooks") / "lock")


def _warnings(own: HookSite | None) -> list[str]:
    for needed in (Path(sys.executable), launcher.SCRIPT):
        if around := mount_table.containing(needed):
            return [f"pgfs is installed in the mount at {around.path}, where a rollback can take it from the hooks."]
    if own and (around := mount_table.containing(user_files.real(own.file))):
        return [f"{own.file} is in the mount at {around.path}, where a rollback can remove the hooks."]
    return []
