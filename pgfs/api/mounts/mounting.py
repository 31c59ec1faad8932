"""Mounts and unmounts one directory."""

import contextlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import NamedTuple

import msgspec

from pgfs import config, processes
from pgfs.api import discovery
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.api.handle import find, find_again, server_here
from pgfs.api.identity import caller
from pgfs.api.mounts import encryption_keys, idle_mounts, requirements
from pgfs.api.mounts.unmounting import unmount_record
from pgfs.daemon import launch, mount_table, registry
from pgfs.daemon.commit import last_head
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.daemon.server_access import Server
from pgfs.errors import PgfsError, UsageError
from pgfs.model import names, paths
from pgfs.model.branches import Branch
from pgfs.model.mounts import Mounting, Unmounting
from pgfs.model.paths import PathLike
from pgfs.store import workspaces
from pgfs.store.content.keys import Key
from pgfs.store.log import writers
from pgfs.store.objects import buckets, s3
from pgfs.transfer import stray_files


class StartedMount(NamedTuple):
    pid: int
    strays: Path | None
    """If programs wrote files into the directory while it was not mounted: where those files were moved."""


def mount(
    directory: PathLike,
    workspace: str | None = None,
    *,
    at: str | None = None,
    read_only: bool = False,
    dsn: str | None = None,
    options: tuple[str, ...] = (),
    foreground: Callable[[Mounting], None] | None = None,
    start: PathLike = ".",
    connection: ServerConnection | None = None,
    encrypt: bool = False,
    key_file: PathLike | None = None,
) -> Mounting:
    """Mounts a branch, and returns when the mount is usable.

    With `foreground`, the mount lasts only as long as this process: mount() calls that function when the mount is
    usable, and returns when the mount is gone. `at` mounts a past tree of `workspace`, or of the workspace at `start`.
    `read_only` mounts an existing branch and follows its changes. An open `connection` replaces `dsn`, and stays open.
    """
    path = discovery.absolute(Path(start, directory))
    limits = config.Limits.from_environment()
    if workspace is not None:
        names.split(workspace)
    requirements.require_fuse(options)
    discovery.require_outside_run("mount")
    _require_usable(path)
    looks_only, read_only = read_only or at is not None, read_only and at is None
    chosen = encryption_keys.chosen_key(path, encrypt, key_file, start)
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as turn:
        connection = connection or opened.enter_context(_server_for(path, workspace, looks_only, dsn, start))
        past = None if at is None else _past(connection, path, workspace, at, start)
        server_dsn = connection.database.dsn
        turn.enter_context(registry.turn_at(path))
        _clear_dead_mounts(path)
        if looks_only:
            branch, created = past[0] if past else _existing(connection, path, workspace, start, "--read-only"), False
        else:
            branch, created = _find_or_create(connection, path, workspace, chosen if encrypt else None)
        if not looks_only:  # its databases move to this mount, and keep their URLs
            idle_mounts.remove(lambda other: other.branch.key == branch.key)
        spelled, version = paths.from_disk(path), past[1] if past else None
        record = Record(spelled, branch, connection.server, version, options, limits, wanted=True, read_only=read_only)
        shown = str(past[1]) if past else None
        report = Mounting(record.spelled_path, branch.workspace, branch.name, shown, created, os.getpid())
        registry.directory_of(record.key)

        with contextlib.ExitStack() as undo:
            if created:
                undo.callback(_discard, connection, branch)
                if chosen and not encrypt:
                    raise encryption_keys.needs_encrypt()
            _require_bucket_library(connection, branch)
            key = encryption_keys.unlock(connection, branch, path, chosen)
            settings = launch.MountSettings(record, Server.of(server_dsn, key), limits)
            report = msgspec.structs.replace(report, encrypted=key is not None, read_only=looks_only)
            _make_directory(path, undo)
            set_aside = opened.enter_context(stray_files.beneath(path))

            def succeed() -> Mounting:
                undo.pop_all()
                turn.close()
                _mark_others_unwanted(record)
                losses = connection.call(last_head.warnings(connection.database, record)) + _stranded(branch)
                return msgspec.structs.replace(report, warnings=losses + stray_files.warnings(path, set_aside()))

            if not foreground:
                report = msgspec.structs.replace(report, pid=launch.in_background(settings))
                return succeed()

            def ready() -> None:
                done = succeed()
                opened.close()
                foreground(done)

            launch.in_foreground(settings, ready)
            _mark_unwanted(record)
            return report


def _require_bucket_library(connection: ServerConnection, branch: Branch) -> None:
    """Without the library, the mount would accept large writes that it could not commit."""
    if connection.call(buckets.load(connection.database, branch.workspace_id)):
        s3.require_library()


def _stranded(branch: Branch) -> list[str]:
    """Warnings about the branch's spools that cannot be committed, because the database has lost earlier history."""
    return [
        f"Writes that follow history which the database has lost are set aside in {spool}."
        for spool, owner in writers.stranded()
        if owner.key == branch.key
    ]


def mount_record(record: Record, connection: ServerConnection) -> StartedMount:
    """Mounts exactly what the record describes. The caller must hold registry.turn_at() for its path."""
    requirements.require_fuse(record.options)
    discovery.require_outside_run(f"mount {record.branch}")
    if (real := discovery.absolute(record.path)) != record.path:
        raise PgfsError(f"{record.path} now leads to {real}.", f"mount it there: pgfs mount {quote(str(real))} -w ...")
    _clear_dead_mounts(record.path)
    branch = find_again(connection, record.branch, record.path)
    record = msgspec.structs.replace(record, branch=branch)
    _require_bucket_library(connection, branch)
    server = Server.of(connection.database.dsn, encryption_keys.unlock(connection, branch, record.path))
    registry.directory_of(record.key)
    with contextlib.ExitStack() as undo:
        _make_directory(record.path, undo)
        with stray_files.beneath(record.path) as set_aside:
            pid = launch.in_background(launch.MountSettings(record, server, record.limits))
            undo.pop_all()
            return StartedMount(pid, set_aside())


def unmount(directory: PathLike, *, force: bool = False, dsn: str | None = None) -> Unmounting:
    """Commits all queued writes, then unmounts. `force` cuts off programs that use the mount, and does not require the
    commit.

    `pgfs mount --all` then leaves the directory alone. For that, this also accepts a directory that a reboot has
    unmounted.
    """
    path = discovery.absolute(directory)
    mounted = mount_table.at(path)
    if mounted and mounted.key:
        location = discovery.locate(path)
        assert location
        record = location.record
        if path != record.path:
            discovery.require_outside_run(f"unmount {path}")
            raise PgfsError(f"{path} is a bind mount of {record.path}.", "remove it with umount")
    elif missing := [record for record in registry.records() if record.path == path and record.wanted]:
        record = missing[0]
        if not Daemon.reach(record):
            _mark_unwanted(record)
            return Unmounting(record.spelled_path, 0, None)
    else:
        around = mount_table.containing(path)
        hint = f"pgfs unmount {quote(str(around.path))}" if around else "pgfs workspaces shows what is mounted"
        raise PgfsError(f"{path} is not a pgfs mount point.", hint)
    try:
        return unmount_record(record, force, dsn)
    finally:
        _mark_unwanted(record)


def _mark_unwanted(record: Record) -> None:
    """Keeps `mount --all` from bringing the mount back, unless it is mounted at this moment."""
    with registry.turn_at(record.path):
        mounted, latest = mount_table.at(record.path), registry.read(record.key)
        if latest and latest.wanted and not (mounted and mounted.key == record.key):
            registry.write(msgspec.structs.replace(latest, wanted=False))


def _mark_others_unwanted(record: Record) -> None:
    """A directory can show only one mount, so `mount --all` must bring back only the latest."""
    for other in registry.records():
        if other.wanted and other.key != record.key and other.path == record.path:
            _mark_unwanted(other)


def _clear_dead_mounts(path: Path) -> None:
    while stale := _require_usable(path):
        mount_table.clear_stale(stale)


def _require_usable(path: Path) -> mount_table.Mounted | None:
    """Refuses a path that cannot be a mount point. Returns the mount that a dead daemon has left there, if any."""
    if config.home().is_relative_to(path):
        raise UsageError(f"pgfs keeps its own data in {config.home()}, inside {path}.", "mount another directory")
    if (around := mount_table.containing(path)) and around.path != path:
        raise PgfsError(f"{path} is inside the pgfs mount at {around.path}.", "mount a directory outside it")
    if mounted := mount_table.at(path):
        record = registry.read(mounted.key) if mounted.key else None
        if record and Daemon.reach(record):
            raise PgfsError(f"{path} is busy: {record.branch} is mounted there.", f"pgfs unmount {quote(str(path))}")
        if not record and not (mounted.key and mount_table.is_dead(path)):
            raise PgfsError(f"{path} is busy: {mounted.source} is mounted there.", "mount another directory")
        return mounted
    try:
        existing = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
        if not existing.is_dir():
            raise PgfsError(f"{existing} is not a directory.", "mount another directory")
        if existing == path and any(os.scandir(path)):
            if not (earlier := registry.read(registry.key_of(path))):
                hint = f"pgfs init {quote(str(path))} adopts them where they are"
            else:  # do not suggest init, which would replace that workspace with a new one
                hint = f"they are not those of {earlier.branch}, which was mounted there: move them out, and try again"
            if not (earlier and stray_files.is_bare(path)):
                raise PgfsError(f"{path} holds files, which a mount would hide.", hint)
        if not os.access(existing, os.W_OK) and (existing != path or path.stat().st_uid != os.geteuid()):
            raise PgfsError(f"You may not write to {existing}.", "mount a directory of your own")
    except OSError as error:
        raise PgfsError(f"Cannot use {path}: {error.strerror}.", "mount another directory") from None
    return None


def _server_for(
    path: Path, workspace: str | None, looks_only: bool, dsn: str | None, start: PathLike
) -> ServerConnection:
    remembered = registry.read(registry.key_of(path))
    if remembered and (workspace is None or names.split(workspace)[0] == remembered.branch.workspace):
        return ServerConnection(discovery.dsn_of(remembered, None, dsn))
    return server_here(start, dsn) if looks_only else ServerConnection(chosen_dsn(dsn))


def _past(
    connection: ServerConnection, path: Path, workspace: str | None, at: str, start: PathLike
) -> tuple[Branch, int]:
    from pgfs.api.history import History

    branch = _existing(connection, path, workspace, start, "--at")
    return branch, History(connection, branch, discovery.tree_path).version(at)


def _existing(connection: ServerConnection, path: Path, workspace: str | None, start: PathLike, option: str) -> Branch:
    if workspace is not None:
        return find(connection, workspace)
    if remembered := registry.read(registry.key_of(path)):
        return find_again(connection, remembered.branch, path)
    if here := discovery.locate(discovery.absolute(start)):
        return find_again(connection, here.record.branch, here.top)
    raise UsageError(f"{option} needs a workspace.", "name it with -w; pgfs workspaces lists them")


def _find_or_create(
    connection: ServerConnection, path: Path, workspace: str | None, key: Key | None
) -> tuple[Branch, bool]:
    """The branch to mount, and whether its workspace is new. A new workspace is encrypted if there is a key."""
    if workspace is not None:
        name, branch_name = names.split(workspace)
        if branch_name == names.MAIN and (created := _create(connection, name, path, key)):
            return created, True
        branch = find(connection, workspace)
    elif remembered := registry.read(registry.key_of(path)):
        branch = find_again(connection, remembered.branch, path)
    else:
        stem = names.derive(path.name)
        return next(filter(None, (_create(connection, name, path, key) for name in names.numbered(stem)))), True
    return branch, False


def _create(connection: ServerConnection, name: str, path: Path, key: Key | None) -> Branch | None:
    """The tree's root gets the mode that the directory has, or would get."""
    mode = stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU if path.exists() else 0o777 & ~processes.umask()
    return connection.call(workspaces.create(connection.database, name, caller(), mode, key))


def _discard(connection: ServerConnection, branch: Branch) -> None:
    with contextlib.suppress(PgfsError):
        connection.call(workspaces.discard_if_unused(connection.database, branch.workspace_id))


def _make_directory(path: Path, undo: contextlib.ExitStack) -> None:
    def remove(directory: Path) -> None:
        with contextlib.suppress(OSError):
            directory.rmdir()

    for directory in reversed((path, *path.parents)):
        if not directory.exists():
            undo.callback(remove, directory)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PgfsError(f"Cannot create {path}: {error.strerror}.", "mount another directory") from None
