"""Finds the workspace that a directory belongs to, and the daemons that serve it."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from pgfs import config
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
    """What shows at `top`: not / under a bind mount."""

    def inside(self, path: PathLike) -> str:
        """A path as the user gave it, spelled from the tree's root."""
        absolute = Path(os.path.normpath(self.directory / path))
        # The way to the mount may lead through symlinks. Inside it they are files, with histories of their own.
        for prefix in [absolute] if absolute.is_relative_to(self.top) else [*reversed(absolute.parents), absolute]:
            real = prefix if prefix.is_relative_to(self.top) else Path(os.path.realpath(prefix))
            if real.is_relative_to(self.top):
                relative = real.relative_to(self.top) / absolute.relative_to(prefix)
                return _of_the_present(tree_path(posixpath.join(self.root, relative)))
        raise UsageError(
            f"{os.fspath(path)} is outside the workspace at {self.top}.",
            "give it relative to the current directory, or from the root with -w",
        )


def _of_the_present(path: str) -> str:
    if path.split("/")[1] == PAST_DIRECTORY.decode():
        raise UsageError(
            f"{path} only shows the past, and has no history of its own.",
            "give the path as it is outside .pgfs, and the past as a ref",
        )
    return path


def tree_path(path: PathLike) -> str:
    if "\0" in os.fspath(path):
        raise UsageError("A path holds a zero byte.", "leave it out: no name has one")
    return paths.from_disk(posixpath.normpath("/" + os.fspath(path).lstrip("/")))


def absolute(path: PathLike) -> Path:
    """Also from a directory that has been deleted: that is just when a rollback is wanted."""
    if confined := identity.current():  # a symlink in the tree must not lead it to another workspace
        return Path(os.path.normpath(Path("/", os.fsdecode(confined.directory), path)))
    current = config.current_directory()
    # Looking at a mount waits for its daemon, which may be stuck. So only what is not known already is resolved.
    joined = Path(current, path)
    if joined == Path(current):
        return joined
    top = Path(os.path.realpath(joined.parent), joined.name)
    return top if (mounted := mount_table.at(top)) and mounted.key else Path(os.path.realpath(joined))


def locate(directory: Path) -> Location | None:
    if (confined := identity.current()) and (record := registry.read(confined.key)):
        places = [(Path(os.fsdecode(place.path)), os.fsdecode(place.part)) for place in confined.places]
        top, part = next((place for place in places if directory.is_relative_to(place[0])), places[-1])
        return Location(record, directory if directory.is_relative_to(top) else top, top, part)
    identity.forbid("look for a mount")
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
    """Under `run --branch` the table of mounts is a private copy, in which one mount stands in for another."""
    records = registry.records()
    homes, places = {record.key: record.path for record in records}, {record.path for record in records}
    for mounted in mount_table.uppermost():
        if mounted.path in places and homes.get(mounted.key or "", mounted.path) != mounted.path:
            raise PgfsError(f"Cannot {action} from inside pgfs run --branch.", "do that before the run, or after it")


def daemons(wanted: Callable[[Record], bool]) -> list[Daemon]:
    return [daemon for record in registry.records() if wanted(record) and (daemon := Daemon.reach(record))]


def dsn_of(record: Record, daemon: Daemon | None, given: str | None) -> Dsn | None:
    """A directory's own server. Its password is never stored, so it comes from the daemon or the user."""
    if daemon:
        return None if daemon.description.dsn is None else Dsn.parse(daemon.description.dsn)
    chosen = chosen_dsn(given)
    if given or (chosen and record.server):
        return chosen
    return None if record.server is None else Dsn.parse(record.server)


def not_in_a_mount(path: Path, hint: str) -> UsageError:
    """A shell that was in a project when init adopted it is in the original, and its prompt does not show that."""
    from pgfs.transfer import resume_state

    for top in (path, *path.parents):
        if (moved := resume_state.of_original(top)) and (mounted := mount_table.at(moved.path)) and mounted.key:
            return UsageError(
                f"{path} is in the original that init set aside, where nothing is logged.",
                f"cd {quote(str(moved.path / path.relative_to(top)))}",
            )
    return UsageError(f"{path} is not in a pgfs mount.", hint)


def mount_statuses(wanted: Callable[[Record], bool]) -> list[MountStatus]:
    """Those whose daemon has died too."""
    keys = {mounted.key for mounted in mount_table.table()}
    found = []
    for record in filter(wanted, registry.records()):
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
