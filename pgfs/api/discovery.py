"""Finds the workspace that a directory belongs to, and the mounts and daemons on this machine."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from pgfs import chdir, config
from pgfs.api import identity
from pgfs.api.connection import chosen_dsn
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control.client import Daemon, Unresponsive
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UsageError
from pgfs.model import paths
from pgfs.model.dsn import Dsn
from pgfs.model.limits import PAST_DIRECTORY
from pgfs.model.mounts import Backlog, MountStatus
from pgfs.model.paths import PathLike


class Location(NamedTuple):
    """A directory in a workspace's tree."""

    record: Record
    directory: Path
    top: Path
    """Where the mount is."""
    root: str = "/"
    """The tree's directory that appears at `top`. It differs from / only under a bind mount."""

    def inside(self, path: PathLike) -> str:
        """Converts a path that the user gave, relative to this directory, to a path from the tree's root."""
        absolute = Path(os.path.normpath(self.directory / path))
        # Symlinks on the way to the mount are followed. Those inside it are not: each has a history of its own.
        for prefix in [absolute] if absolute.is_relative_to(self.top) else [*reversed(absolute.parents), absolute]:
            real = prefix if prefix.is_relative_to(self.top) else Path(os.path.realpath(prefix))
            if real.is_relative_to(self.top):
                relative = real.relative_to(self.top) / absolute.relative_to(prefix)
                return _outside_past_directory(tree_path(posixpath.join(self.root, relative)))
        raise UsageError(
            f"{os.fspath(path)} is outside the workspace at {self.top}.",
            "give it relative to the current directory, or from the root with -w",
        )


def _outside_past_directory(path: str) -> str:
    if path.split("/")[1] == PAST_DIRECTORY.decode():
        raise UsageError(
            f"{path} only shows the past, and has no history of its own.",
            "give the path as it is outside .pgfs, and the past as a ref",
        )
    return path


def tree_path(path: PathLike) -> str:
    """Normalises a path that is given from the tree's root."""
    if "\0" in os.fspath(path):
        raise UsageError("A path holds a zero byte.", "remove it: a file name cannot contain one")
    return paths.from_disk(posixpath.normpath("/" + os.fspath(path).lstrip("/")))


def absolute(path: PathLike) -> Path:
    """The absolute path, with symlinks resolved. It works in a deleted directory too, where a rollback is likely."""
    if confined := identity.confinement():  # a symlink in the tree must not lead to another workspace
        return Path(os.path.normpath(Path("/", os.fsdecode(confined.directory), path)))
    current = chdir.current_directory()
    # Resolving a path in a mount waits for its daemon, which may be stuck. So resolve as little as possible.
    joined = Path(current, path)
    if joined == Path(current):
        return joined
    top = Path(os.path.realpath(joined.parent), joined.name)
    return top if (mounted := mount_table.at(top)) and mounted.key else Path(os.path.realpath(joined))


def locate(directory: Path) -> Location | None:
    """The mount that the directory is in, or else the one that was last mounted exactly there."""
    if (confined := identity.confinement()) and (record := registry.read(confined.key)):
        places = [(Path(os.fsdecode(place.path)), os.fsdecode(place.part)) for place in confined.places]
        top, part = next((place for place in places if directory.is_relative_to(place[0])), places[-1])
        return Location(record, directory if directory.is_relative_to(top) else top, top, part)
    identity.forbid_in_sandbox("look for a mount")
    if (mounted := mount_table.containing(directory)) and mounted.key:
        if record := registry.read(mounted.key):
            return Location(record, directory, mounted.path, mounted.root)
        raise PgfsError(
            f"{mounted.path} was not mounted from {config.home()}.",
            "run the command as the user who mounted it, with the same PGFS_HOME",
        )
    record = registry.read(registry.key_of(directory))
    return Location(record, directory, directory) if record else None


def require_outside_run(action: str) -> None:
    """Refuses inside `pgfs run --branch`. That has a private mount table, in which one mount covers another."""
    records = registry.records()
    homes, places = {record.key: record.path for record in records}, {record.path for record in records}
    for mounted in mount_table.uppermost():
        if mounted.path in places and homes.get(mounted.key or "", mounted.path) != mounted.path:
            raise PgfsError(f"Cannot {action} from inside pgfs run --branch.", "do that before the run, or after it")


def daemons(wanted: Callable[[Record], bool]) -> list[Daemon]:
    """The running daemons of the mounts that `wanted` selects."""
    return [daemon for record in registry.records() if wanted(record) and (daemon := Daemon.reach(record))]


def dsn_of(record: Record, daemon: Daemon | None, given: str | None) -> Dsn | None:
    """The server of a mount. Its password is never stored, so it comes from the running daemon or from the user."""
    if daemon:
        return None if daemon.description.dsn is None else Dsn.parse(daemon.description.dsn)
    chosen = chosen_dsn(given)
    if given or (chosen and record.server):
        return chosen
    return None if record.server is None else Dsn.parse(record.server)


def not_in_a_mount(path: Path, hint: str) -> UsageError:
    """The error for a path outside every mount.

    A shell that was in a project during `pgfs init` is now in the renamed original, though its prompt shows the old
    path. That case gets a message of its own.
    """
    from pgfs.transfer import resume_state

    for top in (path, *path.parents):
        if (moved := resume_state.of_original(top)) and (mounted := mount_table.at(moved.path)) and mounted.key:
            return UsageError(
                f"{path} is in the original that init set aside, where nothing is logged.",
                f"cd {quote(str(moved.path / path.relative_to(top)))}",
            )
    return UsageError(f"{path} is not in a pgfs mount.", hint)


def mount_statuses(wanted: Callable[[Record], bool]) -> list[MountStatus]:
    """The mounts that `wanted` selects, including those whose daemon has died."""
    records = list(filter(wanted, registry.records()))
    keys = {mounted.key for mounted in mount_table.table()} if records else set()
    found = []
    for record in records:
        pid = backlog = member = None
        try:
            if daemon := Daemon.reach(record):
                pid, backlog, member = daemon.description.pid, daemon.description.backlog, daemon.description.member
        except Unresponsive as error:
            pid, backlog = error.pid, Backlog(0, 0, 0, error.cause, None, error.hint)
        if pid or record.key in keys:
            at, log = None if record.at is None else str(record.at), paths.storable(str(record.log))
            names = record.spelled_path, record.branch.workspace, record.branch.name
            ended = None if pid else record.why_ended()
            found.append(MountStatus(*names, at, pid, log, backlog, not record.writes, member, ended))
    return found
