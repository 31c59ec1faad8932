"""Connects coding agents to pgfs, through the hooks in their settings."""

import contextlib
import sys
from pathlib import Path
from shlex import quote

import msgspec

from pgfs import config
from pgfs.agents import health, installation, launcher, vendors
from pgfs.agents.sites import Site
from pgfs.agents.vendors import VENDORS, Vendor
from pgfs.api import identity, locating
from pgfs.api.locating import Location
from pgfs.daemon import mountpoints, registry
from pgfs.daemon.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, RefusedError, UsageError
from pgfs.model import paths
from pgfs.model.hooks import Hooks, HooksChange
from pgfs.model.operations import Caller
from pgfs.model.paths import PathLike
from pgfs.store.locks import locked


def install(
    agent: str, directory: PathLike = ".", *, user: bool = False, worktrees: bool | None = None, dry_run: bool = False
) -> HooksChange:
    """For the mount that the directory is in, or for all of the user's projects. It can be repeated.

    `worktrees` makes Claude Code's worktrees forks. By default that stays as it was installed.
    """
    vendor = vendors.named(agent)
    if worktrees and vendor.name != "claude":
        raise UsageError(f"{vendor.title} has no hooks for worktrees.", "leave out --worktrees")
    if worktrees and user:
        raise UsageError(
            "With --user, --worktrees would break the worktrees of projects outside pgfs.",
            "run pgfs hooks install claude --worktrees in each mount",
        )
    site = _writable_site(vendor, directory, user)
    with _turn(dry_run):
        done = installation.install(site, worktrees, dry_run)
    return msgspec.structs.replace(done, notes=[paths.storable(note) for note in done.notes + _warnings(site)])


def uninstall(agent: str, directory: PathLike = ".", *, user: bool = False, dry_run: bool = False) -> HooksChange:
    """Leaves the settings as they were before, but for what the user has changed since."""
    site = _writable_site(vendors.named(agent), directory, user)
    if not dry_run and (caller := identity.caller()).is_agent:
        _require_right(caller, site)
    with _turn(dry_run):
        done = installation.uninstall(site, dry_run)
    return msgspec.structs.replace(done, notes=[paths.storable(note) for note in done.notes])


def status(agent: str | None = None, directory: PathLike = ".", *, user: bool = False) -> list[Hooks]:
    """Those of the mount that the directory is in, if it is in one, and then the user's own."""
    chosen = VENDORS if agent is None else (vendors.named(agent),)
    reports = []
    if not user and (location := locating.locate(locating.absolute(directory))):
        sites = [_mount_site(vendor, location.record, location.top) for vendor in chosen]
        try:
            _require_answering(location)
            reports = [health.examine(site) for site in sites]
        except PgfsError as error:
            reports = [health.unseen(site, error.cause, error.hint) for site in sites]
    return reports + [health.examine(_user_site(vendor)) for vendor in chosen]


def noteworthy(records: list[Record], answering: list[Record]) -> list[Hooks]:
    """All that are or were installed for these mounts or the user. Only mounts that are `answering` are touched."""
    reports = []
    for record in records:
        for site in (_mount_site(vendor, record, record.path) for vendor in VENDORS):
            if record in answering:
                reports.append(health.examine(site))
            elif site.receipt():
                reports.append(health.unseen(site, f"{record.path} cannot be read now.", site.command("status")))
    reports += [health.examine(_user_site(vendor)) for vendor in VENDORS]
    return [report for report in reports if report.state != "absent"]


def _require_right(caller: Caller, site: Site) -> None:
    """Without its hooks, an agent's calls would not meet the policy."""
    from pgfs.api import guarding
    from pgfs.api.workspace import Workspace

    if not site.root:
        raise RefusedError(
            f"{caller.actor} may not uninstall the user's hooks: it is an agent.", "ask a person to do it"
        )
    with Workspace.open(site.root) as workspace:
        guarding.require(workspace, "set-policy", "uninstall the hooks", "read")


def _mount_site(vendor: Vendor, record: Record, top: Path) -> Site:
    """The directory may show another workspace later, which never had these hooks."""
    return Site(vendor, top, record.directory / f"hooks-{vendor.name}-{record.branch.workspace_uuid}.json")


def _user_site(vendor: Vendor) -> Site:
    return Site(vendor, None, config.home() / "hooks" / f"{vendor.name}-{registry.key_of(vendor.file(None))}.json")


def _writable_site(vendor: Vendor, directory: PathLike, user: bool) -> Site:
    if user:
        return _user_site(vendor)
    path = locating.absolute(directory)
    if not (location := locating.locate(path)):
        raise locating.not_in_a_mount(path, "change into one, or add --user for all of your projects")
    if not location.record.writes:
        raise PgfsError(f"{location.top} is read-only.", "change into a mount that writes a branch")
    _require_answering(location)
    return _mount_site(vendor, location.record, location.top)


def _require_answering(location: Location) -> None:
    if not (daemon := Daemon.reach(location.record)):
        raise PgfsError(f"No daemon serves {location.top}.", f"pgfs mount {quote(str(location.top))}")
    if (backlog := daemon.description.backlog) and backlog.problem:
        raise PgfsError(backlog.problem, backlog.hint or "pgfs status")


def _turn(dry_run: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if dry_run else locked(config.private_directory("hooks") / "lock")


def _warnings(site: Site) -> list[str]:
    for needed in (Path(sys.executable), launcher.SCRIPT):
        if around := mountpoints.containing(needed):
            return [f"pgfs is installed in the mount at {around.path}, where a rollback can take it from the hooks."]
    if site.root and site.vendor.name == "codex" and (own := _user_site(site.vendor)).receipt():
        return [f"Codex runs the hooks in {own.file} as well. One set is enough: {site.command('uninstall')}"]
    return []
