"""Installs and uninstalls the hooks and the skill of one agent in one place."""

import contextlib
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pgfs.agents import blocking_settings, launcher, settings_file, user_files
from pgfs.agents.hook_sites import HookSite, Receipt
from pgfs.agents.jsonc import JsonError
from pgfs.agents.settings_file import OriginalLayout
from pgfs.agents.vendors import WORKTREE_EVENTS
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.hooks import FileChange, HooksChange

SKILL = Path(__file__).with_name("SKILL.md")
# Digests of earlier releases' skills. A project that was ejected, forked or cloned has one without a receipt.
_EARLIER_SKILLS = ("12ef284d205fdecf6d1627d7d698532edbb5d77efe88d11f515b635cee2d2fab",)


def install(site: HookSite, worktrees: bool | None, directory: Path | None, dry_run: bool) -> HooksChange:
    """`worktrees` is None to leave the worktree hooks as they are. `directory` is where the agent would start."""
    receipt = site.receipt() or Receipt()
    old, new = _settings(site, receipt, worktrees)
    changes, notes = [], []
    if (script := user_files.read(launcher.path())) != launcher.content():
        changes.append(_written(launcher.path(), script))
        if not dry_run:
            launcher.write()
    if new != old:
        changes.append(_written(site.file, old))
        if not dry_run:
            _write(site.file, new.encode(), receipt)
        notes.append(site.vendor.consent)
    try:
        changes += _install_skill(site, receipt, dry_run)
    except PgfsError as error:  # the hooks work without it
        notes.append(f"{error.cause} For pgfs's skill, {error.hint}.")
    if not dry_run:
        site.remember(receipt)
    if obstacle := blocking_settings.find(site, new, directory):
        notes.append(f"{obstacle.cause} For the hooks to run, {obstacle.hint}.")
    return HooksChange(site.vendor.name, paths.storable(str(site.file)), changes, dry_run, notes)


def uninstall(site: HookSite, dry_run: bool, kept: dict[str, object] | None = None) -> HooksChange:
    """Leaves the launcher, which other projects use too. The `kept` entries stay, and with them the skill."""
    receipt, old = site.receipt() or Receipt(), site.format.load(site.file)
    made = {Path(os.fsdecode(path)) for path in receipt.made}
    changes, notes = [], []
    if old is not None and (new := site.format.without_hooks(old, receipt.traces, kept)) != old:
        if not new and (site.vendor.layout == "plugin" or user_files.real(site.file) in made):
            changes.append(_remove(site.file, dry_run))
        else:
            changes.append(_written(site.file, old))
            if not dry_run:
                _write(site.file, new.encode(), receipt)
    try:
        if not kept and _our_skill(site, receipt) is not None and not site.skill.is_symlink():
            changes.append(_remove(site.skill, dry_run))
            made.add(site.skill.parent)
    except PgfsError as error:
        notes.append(error.cause)
    if not dry_run:
        for directory in sorted(made, reverse=True):
            with contextlib.suppress(OSError):
                directory.rmdir()
        site.receipt_file.unlink(missing_ok=True)
    return HooksChange(site.vendor.name, paths.storable(str(site.file)), changes, dry_run, notes)


def committed(site: HookSite) -> dict[str, object]:
    """pgfs's entries in the last commit of the project's git repository, without those that work only in a mount."""
    assert site.root
    command = ["git", "-C", str(site.root), "cat-file", "blob", f"HEAD:./{site.file.relative_to(site.root)}"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        entries = site.format.ours(done.stdout.decode())
    except (OSError, UnicodeDecodeError, JsonError):
        return {}
    return {event: groups[0] for event, groups in entries.items() if event not in WORKTREE_EVENTS}


def _settings(site: HookSite, receipt: Receipt, worktrees: bool | None) -> tuple[str | None, str]:
    """The settings file's text as it is, and as it should be."""
    old = site.format.load(site.file, site.vendor.entries(bool(worktrees)))
    present = site.format.ours(old)
    if worktrees is None and (worktrees := "WorktreeCreate" in present or receipt.worktrees):
        return _settings(site, receipt, worktrees)
    if worktrees and (line := settings_file.foreign_line(old or "", "WorktreeCreate")):
        raise PgfsError(
            f"{site.file}, line {line}: another hook makes the worktrees already.",
            "remove that hook, or install with --no-worktrees",
        )
    if not present:  # the receipt is of a file that has since been replaced
        receipt.traces = OriginalLayout()
        receipt.made = [path for path in receipt.made if path != bytes(user_files.real(site.file))]
    receipt.worktrees = worktrees
    return old, site.format.with_hooks(old or "", site.vendor.entries(worktrees), receipt.traces, site.vendor.required)


def _install_skill(site: HookSite, receipt: Receipt, dry_run: bool) -> list[FileChange]:
    old, new = _our_skill(site, receipt), SKILL.read_bytes()
    is_current = old is not None and _digest(old) == _digest(new)
    if not (is_current or dry_run):
        _write(site.skill, new, receipt)
    receipt.skill = _digest(new)
    return [] if is_current else [_written(site.skill, old)]


def _our_skill(site: HookSite, receipt: Receipt) -> bytes | None:
    """The installed skill, or None if there is no file. Raises if the user wrote or changed it."""
    with _explaining("read", site.skill):
        found = user_files.read(site.skill)
    if found is not None and _digest(found) not in (receipt.skill, _digest(SKILL.read_bytes()), *_EARLIER_SKILLS):
        raise PgfsError(f"{site.skill} is not what pgfs wrote, so it stays.", "move it away and install again")
    return found


def _digest(skill: bytes) -> str:
    return hashlib.sha256(skill.replace(b"\r\n", b"\n")).hexdigest()  # git may have converted it


def _write(path: Path, content: bytes, receipt: Receipt) -> None:
    made = user_files.missing(path)
    with _explaining("write", path):
        user_files.replace(path, content)
    receipt.made = sorted({*receipt.made, *map(bytes, made)})


def _written(path: Path, old: str | bytes | None) -> FileChange:
    return FileChange(paths.storable(str(path)), "added" if old is None else "modified")


def _remove(path: Path, dry_run: bool) -> FileChange:
    if not dry_run:
        with _explaining("remove", path):
            user_files.real(path).unlink()
    return FileChange(paths.storable(str(path)), "deleted")


@contextlib.contextmanager
def _explaining(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = f"make {user_files.real(path).parent} a directory that you can write"
        raise PgfsError(f"Cannot {action} {path}: {error.strerror}.", hint) from None
