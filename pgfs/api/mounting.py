"""Mounts and unmounts."""

import contextlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from pgfs import config
from pgfs.api import locating, requirements
from pgfs.api.connection import Connection, chosen_dsn
from pgfs.api.history import History
from pgfs.api.workspace import caller, find, find_again, server_here, writing_daemon
from pgfs.daemon import launch, mountpoints, protocol, registry, settings
from pgfs.daemon.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names, paths
from pgfs.model.reports import Backlog, Branch, Mounting, Unmounting, spell
from pgfs.store import workspaces, writers
from pgfs.store.locks import locked


def mount(
    directory: str | os.PathLike[str],
    workspace: str | None = None,
    *,
    at: str | None = None,
    dsn: str | None = None,
    options: tuple[str, ...] = (),
    foreground: Callable[[Mounting], None] | None = None,
    start: str | os.PathLike[str] = ".",
) -> Mounting:
    """Returns when the mount is usable.

    With `foreground`, this process serves the mount instead: it calls that function when the mount is
    usable, and returns when it is gone. `at` shows the past of `workspace`, or of the one at `start`.
    """
    path = locating.absolute(Path(start, directory))
    limits = config.Limits.from_environment()
    if workspace is not None:
        names.split(workspace)
    chosen_dsn(dsn)
    requirements.require_fuse("allow_other" in options)
    _require_usable(path)
    with contextlib.ExitStack() as mounting:
        config.private_directory("mounts")
        mounting.enter_context(locked(config.home() / "mounts" / f"{registry.key_of(path)}.lock"))
        _clear_or_refuse(path)
        with _choose(path, workspace, at, dsn, start) as (connection, branch, created):
            version = None if at is None else History(connection, branch, locating.tree_path).version(at)
            if at is None and (other := writing_daemon(branch)):
                raise PgfsError(
                    f"{branch} is mounted at {other.record.path} already.", "work there, or unmount it first"
                )
            record = Record(paths.as_text(os.fsencode(path)), branch, connection.server, version, options)
            order = launch.Launch(record, settings.Server.of(connection.database.dsn), limits)
            registry.directory_of(record.key)
            shown = spell(version) if version else None
            report = Mounting(record.spelled_path, branch.workspace, branch.name, shown, created, os.getpid())
            with _creating(path) as keep:
                if not foreground:
                    pid = launch.in_background(order)
                    keep()
                    return msgspec.structs.replace(report, pid=pid)
                from pgfs.daemon.mount_process import serve

                def ready() -> None:
                    keep()
                    mounting.close()
                    connection.close()
                    foreground(report)

                serve(order, ready)
                return report


def unmount(directory: str | os.PathLike[str], force: bool = False, dsn: str | None = None) -> Unmounting:
    """Commits everything first. `force` cuts off the mount's users, and does not insist on the commit."""
    path = locating.absolute(directory)
    mounted = mountpoints.at(path)
    if not mounted or not mounted.key:
        around = mountpoints.containing(path)
        hint = f"pgfs unmount {around.path}" if around else "pgfs workspaces shows what is mounted"
        raise PgfsError(f"{path} is not a pgfs mount point.", hint)
    location = locating.locate(path)
    assert location
    record = location.record
    if path != record.path:
        raise PgfsError(f"{path} is a bind mount of {record.path}.", "remove it with umount")
    if daemon := Daemon.reach(record):
        left = daemon.ask(protocol.Unmount(force), Backlog)
        return Unmounting(record.spelled_path, left.operations, left.rescue_branch)
    mountpoints.clear_stale(mounted)
    if record.at is None:
        with Connection(locating.dsn_of(record, None, dsn)) as connection:
            branch = find_again(connection, record.branch, path)
            connection.call(writers.recover(connection.database, branch))
    return Unmounting(record.spelled_path, 0, None)


def _require_usable(path: Path) -> None:
    """What can be refused without a lock, and so without creating anything."""
    if config.home().is_relative_to(path):
        raise UsageError(f"pgfs keeps its own data in {config.home()}, inside {path}.", "mount another directory")
    if (around := mountpoints.containing(path)) and around.path != path:
        raise PgfsError(f"{path} is inside the pgfs mount at {around.path}.", "mount a directory outside it")
    if mounted := mountpoints.at(path):
        if not mounted.key:
            raise PgfsError(f"{path} is busy: {mounted.source} is mounted there.", "mount another directory")
        return
    try:
        existing = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
        if not existing.is_dir():
            raise PgfsError(f"{existing} is not a directory.", "mount another directory")
        if existing == path and any(os.scandir(path)):
            raise PgfsError(
                f"{path} holds files, which a mount would hide.",
                "mount an empty directory and cp -a the project into it (pgfs init will adopt one in place)",
            )
        if not os.access(existing, os.W_OK) and (existing != path or path.stat().st_uid != os.geteuid()):
            raise PgfsError(f"You may not write to {existing}.", "mount a directory of your own")
    except OSError as error:
        raise PgfsError(f"Cannot use {path}: {error.strerror}.", "mount another directory") from None


def _clear_or_refuse(path: Path) -> None:
    while (mounted := mountpoints.at(path)) and mounted.key:
        record = registry.read(mounted.key)
        if record and Daemon.reach(record):
            raise PgfsError(f"{path} is busy: {record.branch} is mounted there.", f"pgfs unmount {path}")
        if not record and not mountpoints.is_dead(path):
            raise PgfsError(f"{path} is busy: it was mounted from another PGFS_HOME.", "mount another directory")
        mountpoints.clear_stale(mounted)
    _require_usable(path)


@contextlib.contextmanager
def _choose(
    path: Path, workspace: str | None, at: str | None, dsn: str | None, start: str | os.PathLike[str]
) -> Iterator[tuple[Connection, Branch, bool]]:
    """The branch to mount, and whether its workspace is new. A new one is taken back if mounting fails."""
    remembered = registry.read(registry.key_of(path))
    if at is not None and workspace is None:
        here = locating.locate(locating.absolute(start))
        remembered = remembered or (here.record if here else None)
        if not remembered:
            raise UsageError("--at needs a workspace.", "name it with -w; pgfs workspaces lists them")
    if remembered and workspace is not None and names.split(workspace)[0] != remembered.branch.workspace:
        remembered = None
    if remembered:
        connection = Connection(locating.dsn_of(remembered, None if dsn else Daemon.reach(remembered), dsn))
    else:
        connection = server_here(start, dsn) if at is not None else Connection(chosen_dsn(dsn))

    with connection:
        created = None
        if workspace is None and remembered:
            branch = find_again(connection, remembered.branch, path)
        elif workspace is None:
            stem = names.derive(path.name)
            numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            branch = created = next(filter(None, (_create(connection, name, path) for name in numbered)))
        else:
            name, branch_name = names.split(workspace)
            created = _create(connection, name, path) if at is None and branch_name == names.MAIN else None
            branch = created or find(connection, workspace)
        try:
            yield connection, branch, created is not None
        except PgfsError:
            if created:
                with contextlib.suppress(PgfsError):
                    connection.call(workspaces.discard_if_unused(connection.database, created.workspace_id))
            raise


def _create(connection: Connection, name: str, path: Path) -> Branch | None:
    """The tree's root gets the mode that the directory has, or would get."""
    if path.exists():
        mode = stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU
    else:
        os.umask(umask := os.umask(0o077))
        mode = 0o777 & ~umask
    return connection.call(workspaces.create(connection.database, name, caller(), mode))


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[Callable[[], None]]:
    """Creates the directory, and removes it again unless the function yielded is called."""
    missing = [directory for directory in (path, *path.parents) if not directory.exists()]
    try:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PgfsError(f"Cannot create {path}: {error.strerror}.", "mount another directory") from None
        yield missing.clear
    finally:
        for directory in missing:
            with contextlib.suppress(OSError):
                directory.rmdir()
