"""Checks whether an agent's hooks are installed, and whether they would run."""

from pathlib import Path

from pgfs.agents import blocking_settings, launcher
from pgfs.agents.hook_sites import HookSite
from pgfs.agents.settings_file import OriginalLayout
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.hooks import Hooks, State


def judge(user: HookSite, project: HookSite | None, directory: Path | None) -> list[Hooks]:
    """Reports on the project's hooks, if there is a project, and on the user's, for an agent that starts in
    `directory`.
    """
    own = examine(user, directory)
    if not project:
        return [own]
    shared, vendor = examine(project, directory), project.vendor
    is_missed = directory and project.root not in vendor.projects(directory)
    if is_missed and shared.state == "installed" and (shared.worktrees or own.state != "installed"):
        cause = f"{vendor.title} does not read {project.file} when it starts in {directory}."
        hint = f"for forks as worktrees, start it in {project.root}" if own.state == "installed" else None
        shared = _report(project, "stale", shared.worktrees, cause, hint or user.command("install"))
    return [shared, own]


def examine(site: HookSite, directory: Path | None) -> Hooks:
    receipt, install = site.receipt(), site.command("install")
    try:
        text = site.format.load(site.file)
        present = site.format.ours(text)
        worktrees = "WorktreeCreate" in present or bool(receipt and receipt.worktrees)
        wanted = {event: [group] for event, group in site.vendor.entries(worktrees).items()}
    except PgfsError as error:
        return _report(site, "stale" if receipt else "absent", False, error.cause, error.hint)
    if text is None or not present:
        if receipt:
            return _report(site, "gone", worktrees, f"The hooks are no longer in {site.file}.", install)
        return _report(site, "absent", False)
    if differing := [event for event in wanted | present if wanted.get(event) != present.get(event)]:
        cause = f"The hook for {differing[0]} in {site.file} is missing, or not what this pgfs writes."
        return _report(site, "stale", worktrees, cause, install)
    if site.format.with_hooks(text, site.vendor.entries(worktrees), OriginalLayout()) != text:  # a plugin's code
        return _report(site, "stale", worktrees, f"{site.file} is not what this pgfs writes.", install)
    if fault := launcher.fault():
        return _report(site, "stale", worktrees, fault, install)
    if obstacle := blocking_settings.find(site, text, directory):
        return _report(site, "stale", worktrees, *obstacle)
    return _report(site, "installed", worktrees)


def unmounted_worktrees(site: HookSite) -> Hooks:
    cause = f"The hooks for worktrees in {site.file} fail outside a mount."
    return _report(site, "stale", True, cause, site.command("uninstall"))


def unseen(site: HookSite, cause: str, hint: str) -> Hooks:
    """The report for hooks inside a mount that cannot be read now."""
    receipt = site.receipt()
    return _report(site, "unknown", bool(receipt and receipt.worktrees), cause, hint)


def _report(site: HookSite, state: State, worktrees: bool, cause: str | None = None, hint: str | None = None) -> Hooks:
    mount, file = paths.storable(str(site.root)) if site.root else None, paths.storable(str(site.file))
    cause, hint = cause and paths.storable(cause), hint and paths.storable(hint)
    return Hooks(site.vendor.name, mount, file, state, worktrees, cause, hint)
