"""Forks that take the place of Claude Code's git worktrees."""

import contextlib
import os
from pathlib import Path

import msgspec

from pgfs.agents import user_files
from pgfs.api import discovery
from pgfs.api.branches import forks
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.mounts import mounting
from pgfs.daemon import registry
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names
from pgfs.model.branches import Branch
from pgfs.model.paths import PathLike
from pgfs.util.decoding import UNREADABLE

_LONGEST_STEM = 56  # in characters of up to four bytes, so that it fits in a directory's name
_MARKER = "worktree.json"


class _Marker(msgspec.Struct, frozen=True):
    """Kept beside the record of a mount that `create` made."""

    name: str
    branch: Branch


def create(name: str, directory: PathLike = ".") -> Path:
    """Forks the mount that the directory is in, and mounts the fork beside it. Repeating a name gives the same fork."""
    path = discovery.absolute(directory)
    if not (location := discovery.locate(path)):
        raise PgfsError(
            f"{path} is not in a pgfs mount, so it cannot be forked.",
            "pgfs hooks uninstall claude --project",
        )
    folder = location.top.with_name(location.top.name + ".forks")
    with registry.turn_at(folder), WorkspaceHandle.open(path) as workspace:
        for record in registry.records():
            is_sibling = record.path.parent == folder and record.branch.workspace_key == workspace.branch.workspace_key
            if is_sibling and record.wanted and _name_of(record) == name:
                if not Daemon.reach(record):
                    mounting.mount(record.path, connection=workspace.connection)
                return record.path
        place = _fork(workspace, names.derive(name[:_LONGEST_STEM]), folder)
        made = registry.read(registry.key_of(place))
        assert made
        user_files.replace(made.directory / _MARKER, msgspec.json.encode(_Marker(name, made.branch)))
        return place


def remove(directory: PathLike) -> Branch:
    """Unmounts what `create` mounted. The branch stays."""
    path = discovery.absolute(directory)
    with registry.turn_at(path.parent):
        record = registry.read(registry.key_of(path))
        if not record or _name_of(record) is None:
            raise PgfsError(f"pgfs did not make {path} as a worktree, so it stays.", "remove it yourself")
        # The agent's current directory may still be in the mount. Forcing loses no write.
        left = mounting.unmount(path, force=True).spooled_operations if record.wanted else 0
        if not left:  # otherwise the next mount needs the record to find the queued writes
            with registry.turn_at(path):
                registry.forget(record.key)
            with contextlib.suppress(OSError):
                path.rmdir()
                path.parent.rmdir()
    return record.branch


def _fork(workspace: WorkspaceHandle, stem: str, folder: Path) -> Path:
    taken = {branch.name for branch in forks.list_branches(workspace)}

    def fork_as(stem: str) -> Path:
        name = next(name for name in names.numbered(stem) if name not in taken and not os.path.lexists(folder / name))
        forks.fork(workspace, name, mount=folder / name)
        return folder / name

    try:
        return fork_as(stem)
    except UsageError:  # the name would read as a savepoint, a time or a version
        return fork_as(f"try-{stem}")


def _name_of(record: Record) -> str | None:
    try:
        marker = msgspec.json.decode((record.directory / _MARKER).read_bytes(), type=_Marker)
    except (OSError, *UNREADABLE):
        return None
    return marker.name if marker.branch.key == record.branch.key else None
