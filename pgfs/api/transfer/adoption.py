"""`pgfs init`: replaces a project's directory with a mount of a new workspace that holds the same files.

The order is: copy, verify, rename the original, record the mount point, mount. Until the mount point is recorded, a
failure or the next run takes everything back. After that, the next run only mounts. Running programs may write to the
path between the rename and the mount: see pgfs/transfer/stray_files.py.
"""

import contextlib
import os
import stat
import sys
import time
from functools import partial
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from pgfs import chdir, config
from pgfs.api import discovery
from pgfs.api.branches import deletion, savepoints
from pgfs.api.connection import ServerConnection, chosen_dsn, remembered_dsn
from pgfs.api.handle import WorkspaceHandle, find, find_again
from pgfs.api.identity import caller
from pgfs.api.limits.disk_limit import DiskLimit, SizeEstimate
from pgfs.api.limits.ingestion import ingest_for
from pgfs.api.mounts import encryption_keys, mounting, requirements
from pgfs.api.transfer import import_export
from pgfs.daemon import early_daemon, mount_table, registry
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError, UsageError
from pgfs.model import limits, names, paths
from pgfs.model.branches import Branch
from pgfs.model.objects import Bucket
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.transfers import Move
from pgfs.store import local_files, workspaces
from pgfs.store.content import ciphers, keyring, keys
from pgfs.store.content.keys import Key
from pgfs.store.objects.buckets import BucketLocation
from pgfs.store.trees import Trees
from pgfs.transfer import directory_reader, directory_users, durable_io, resume_state, stray_files, verify
from pgfs.transfer.directory_cursor import file_error
from pgfs.transfer.ingest import Ingest
from pgfs.transfer.resume_state import ResumeState
from pgfs.transfer.tally import BackgroundPhase, Tally
from pgfs.upkeep.objects import configuration

SAVEPOINT = "init"
_PASSES = 4
_STARTING_SECONDS = 60


def init(
    directory: PathLike = ".",
    name: str | None = None,
    *,
    dsn: str | None = None,
    allow_other: bool = False,
    encrypt: bool = False,
    key_file: PathLike | None = None,
    objects: Bucket | None = None,
    force: bool = False,
    dry_run: bool = False,
    progress: Show = unseen,
) -> Move:
    """Imports a whole directory into a new workspace, verifies the copy, and mounts it at the directory's path.

    The original is renamed, and never changed. `force` goes ahead even if programs are writing to the directory, or
    another workspace was mounted there. With `objects`, the content of large files goes to that bucket.
    """
    path = _project_at(discovery.absolute(directory))
    options = ("allow_other",) * allow_other
    if name is not None:
        name, branch = names.split(name)
        if branch != names.MAIN:
            raise UsageError("init makes a new workspace, whose branch is main.", f"give -w {quote(name)}")
    limits = config.Limits.from_environment()
    requirements.require_fuse(options)
    discovery.require_outside_run("adopt a directory")
    if key_file is not None and not encrypt:
        raise encryption_keys.needs_encrypt()
    key = encryption_keys.chosen_key(path, encrypt, key_file)
    dsn = chdir.absolute_dsn(dsn)
    with resume_state.exclusively(path), directory_users.outside_of(path):
        earlier, warnings = resume_state.read(path), list[str]()
        if found := _adopted_already(path, earlier, name, dsn, key, dry_run):
            return replace(found, dry_run=dry_run)
        if earlier and earlier.kind == "init" and not earlier.is_done:
            if dry_run:
                raise PgfsError(f"An init of {path} was interrupted.", "run it without --dry-run")
            warnings = _back_out(earlier, dsn)
        _require_movable(path)
        if not force:
            _require_no_workspace(path)
            _require_no_writers(path)
        with ServerConnection(chosen_dsn(dsn)) as connection, contextlib.ExitStack() as early:
            name, aside = free_name(connection, path, name), durable_io.unused_sibling(path, ".pgfs-original")
            site = connection.call(configuration.tried(objects)) if objects else None
            directory_reader.require_readable(path, Tally("Listing", progress))
            limit = DiskLimit(connection, f"Adopting {path}")
            limit.check([path], lambda: limit.require(_size_in_database(connection, path, site, progress)))
            if dry_run:
                stamps = directory_reader.fingerprints_of(path)
                size = sum({s.identity: s.size for s in stamps.values() if stat.S_ISREG(s.mode)}.values())
                return Move(
                    paths.from_disk(path), name, names.MAIN, None, len(stamps) - 1, size, paths.from_disk(aside),
                    dry_run=True,
                )  # fmt: skip
            plan = ResumeState("init", os.fsencode(path), os.fsencode(aside), connection.server, name)
            plan.inode = path.stat().st_ino
            try:
                adopted = _adopt(connection, plan, key, site, limit, early, progress)
                record = Record(paths.from_disk(path), adopted, plan.server, None, options, limits)
            except BaseException as error:
                _give_up(plan, dsn, error)
                raise
            started = _mount_first(connection, plan, replace(record, wanted=True), dsn)
        return _finished(plan, started.strays, warnings)


def _size_in_database(connection: ServerConnection, path: Path, site: BucketLocation | None, progress: Show) -> int:
    estimate = SizeEstimate(connection)
    with Ingest(ciphers.CLEAR, estimate.add, Tally("Measuring", progress), site.threshold if site else None) as ingest:
        items, _ = directory_reader.read(path, ingest)
    return estimate.size(len(items))


def _project_at(path: Path) -> Path:
    """The project's path, given the renamed original. A shell that was in the project has moved with the original."""
    moved = resume_state.of_original(path)
    return moved.path if moved and (not moved.is_done or _record_of(moved)) else path


def _record_of(plan: ResumeState) -> Record | None:
    record = registry.read(registry.key_of(plan.path))
    return record if record and plan.branch and record.branch.workspace_uuid == plan.branch.workspace_uuid else None


def _adopted_already(
    path: Path, earlier: ResumeState | None, workspace: str | None, dsn: str | None, key: Key | None, dry_run: bool
) -> Move | None:
    """The report for a directory that is adopted already, which is mounted if needed. Otherwise None."""
    record, mounted = registry.read(registry.key_of(path)), mount_table.at(path)
    plan = earlier if earlier and earlier.kind == "init" and _record_of(earlier) else None
    if record is None or (mounted and mounted.key != record.key):
        return None
    if earlier and earlier.kind == "init" and not (plan or earlier.is_done) and earlier.is_at(earlier.aside):
        return None
    if not (mounted or (plan and not plan.is_done) or (path.is_dir() and durable_io.is_empty(path))):
        return None
    if workspace not in (None, record.branch.workspace):
        raise PgfsError(f"{path} is {record.branch} already.", "leave out -w")
    if key and not keys.is_known(record.branch.workspace_uuid):
        raise encryption_keys.not_encrypted(record.branch)
    if key and not dry_run:
        with ServerConnection(discovery.dsn_of(record, Daemon.reach(record), dsn)) as connection:
            encryption_keys.unlock(connection, find_again(connection, record.branch, path), path, key)
    aside = None if dry_run else _mount_again(record, dsn, key)
    if plan and not plan.is_done and not dry_run:
        return _finished(plan, aside, [])
    warnings = stray_files.warnings(path, aside)
    if plan and plan.verified and plan.is_at(plan.aside):
        left_behind = directory_users.left_behind(plan.aside)
        return replace(plan.verified, omissions=[], left_behind=left_behind, already_done=True, warnings=warnings)
    branch = record.branch
    return Move(record.spelled_path, branch.workspace, branch.name, None, 0, 0, already_done=True, warnings=warnings)


def _adopt(
    connection: ServerConnection,
    plan: ResumeState,
    key: Key | None,
    site: BucketLocation | None,
    limit: DiskLimit,
    early: contextlib.ExitStack,
    progress: Show,
) -> Branch:
    """Copies and verifies until the workspace matches the original, and renames the original.

    It starts the mount's daemon near the end, and leaves it in `early`.
    """
    assert plan.workspace
    plan.save()
    plan.branch = connection.call(workspaces.create(connection.database, plan.workspace, caller(), key=key))
    if plan.branch is None:
        name = plan.workspace
        plan.workspace = None  # that workspace is someone else's, so _back_out() must not erase it
        raise _taken(name)
    plan.save()
    encryption_keys.unlock(connection, plan.branch, plan.path, key)
    if site:
        connection.call(configuration.save(connection.database, plan.branch.workspace_id, site, None))
    workspace, top = WorkspaceHandle(connection, plan.branch), plan.path
    trees = Trees(connection.database, plan.branch.workspace_id)

    def fetch(hashes: set[bytes]) -> dict[bytes, bytes]:
        return connection.call(trees.chunks(hashes))

    known: directory_reader.Bodies = {}
    for _ in range(_PASSES):
        tally = Tally("Reading", progress)
        with workspace.connection.pinning(workspace.branch.workspace_id, None):
            with ingest_for(workspace, tally, limit) as ingest:
                items, stamps = directory_reader.read(top, ingest, known)
            prove = partial(verify.proven_bodies, items, top, stamps, known, fetch)
            with BackgroundPhase("Verifying", progress, prove) as proof:
                workspace.on_draft = lambda _: proof.start()  # from then on, Python mostly waits for the server
                edit = import_export.commit(workspace, "init", items, b"", progress)
                proven = proof.result()
        version = edit.version or edit.before
        tree = import_export.stored_tree(workspace.history(), int(version))
        wrong = verify.differences(tree, top, stamps, Tally("Verifying", progress), proven)
        wrong |= verify.other_attributes(tree, items)
        if not wrong:
            early.close()
            early.enter_context(early_daemon.started(plan.path))
            top = _set_aside(plan)
            # From now on no program can reach the original by its path. Any change until now needs another pass.
            if (latest := directory_reader.fingerprints_of(top)) != stamps:
                wrong = {path for path, _ in stamps.items() ^ latest.items()}
        if not wrong:
            savepoints.savepoint(workspace, SAVEPOINT, "As it was adopted")
            plan.verified = Move(
                paths.from_disk(plan.path), plan.workspace, names.MAIN, version, len(items) - 1, tree.size,
                paths.from_disk(top), SAVEPOINT, tally.omissions(),
            )  # fmt: skip
            plan.save()
            return plan.branch
        doubted = {stamps.get(path) for path in wrong}
        known = {stamp: body for stamp, body in proven.items() if stamp not in doubted}
    raise PgfsError(
        f"{plan.path}{os.fsdecode(max(wrong))} differed from its copy {_PASSES} times, so nothing was adopted.",
        "stop what writes to it, and try again",
    )


def _set_aside(plan: ResumeState) -> Path:
    try:
        if not plan.is_at(plan.aside):
            if not plan.is_at(plan.path):
                raise PgfsError(f"{plan.path} was replaced while it was read.", "try again")
            durable_io.rename_no_replace(plan.path, plan.aside)
            stray_files.make_bare(plan.path)
            local_files.sync_names(plan.path.parent)
    except OSError as error:
        raise file_error("rename", plan.path, b"", error, "copy the files into a new mount with pgfs import") from None
    return plan.aside


def _mount_first(
    connection: ServerConnection, plan: ResumeState, record: Record, dsn: str | None
) -> mounting.StartedMount:
    try:
        with registry.turn_at(plan.path):
            registry.write(record)
            return mounting.mount_record(record, connection)
    except (PgfsError, OSError) as error:
        if not mount_table.at(plan.path):
            with contextlib.suppress(PgfsError, OSError):
                registry.forget(record.key)
                _give_up(plan, dsn, error)
        raise


def _mount_again(record: Record, dsn: str | None, key: Key | None) -> Path | None:
    """Returns where stray files were moved. It waits for any daemon that an interrupted init has started."""
    deadline = time.monotonic() + _STARTING_SECONDS
    with registry.turn_at(record.path):
        while not Daemon.reach(record):
            if time.monotonic() > deadline or not directory_users.is_running(
                ["pgfs.daemon.mount_process", str(record.path)]
            ):
                with ServerConnection(discovery.dsn_of(record, None, dsn)) as connection:
                    if key:
                        keyring.use(connection.database, key)
                    return mounting.mount_record(replace(record, wanted=True), connection).strays
            time.sleep(0.05)
    return None


def _finished(plan: ResumeState, aside: Path | None, warnings: list[str]) -> Move:
    assert plan.verified
    left_behind = directory_users.left_behind(plan.aside)
    if aside and not stray_files.bring_in(aside, plan.path):
        warnings = warnings + stray_files.warnings(plan.path, aside)
        left_behind = list({holder.pid: holder for holder in left_behind + directory_users.left_behind(aside)}.values())
    plan.is_done = True
    plan.save()
    return replace(plan.verified, left_behind=left_behind, warnings=warnings)


def _give_up(plan: ResumeState, dsn: str | None, error: BaseException) -> None:
    with contextlib.suppress(PgfsError, OSError):  # the next run tries again
        stray_files.add_warnings(error, _back_out(plan, dsn))


def _back_out(plan: ResumeState, dsn: str | None) -> list[str]:
    """Takes back an unfinished init, and returns warnings."""
    kept_out = []
    if plan.is_at(plan.aside):
        try:
            kept_out = stray_files.replace_bare(plan.aside, plan.path)
        except OSError as error:
            raise PgfsError(
                f"An interrupted init left the project at {plan.aside}, and cannot move it back: {error.strerror}.",
                f"unmount or move what is at {plan.path} now, and run pgfs init again",
            ) from None
        local_files.sync_names(plan.path.parent)
    server = remembered_dsn(plan.server, chosen_dsn(dsn))
    with contextlib.suppress(PgfsError), ServerConnection(server) as connection:  # at worst, a workspace is left over
        _erase_copy(connection, plan)
    plan.drop()
    return stray_files.warnings(plan.path, *kept_out)


def _erase_copy(connection: ServerConnection, plan: ResumeState) -> None:
    """Erases the unfinished init's workspace, unless someone has used it since."""
    if plan.branch:
        copy = WorkspaceHandle(connection, find_again(connection, plan.branch, plan.path))
        copy.flush()
        if connection.call(workspaces.is_work_of(connection.database, copy.branch.workspace_id, plan.pid)):
            deletion.delete_workspace(copy, now=True)
    elif plan.workspace:
        empty = find(connection, plan.workspace)
        connection.call(workspaces.discard_if_unused(connection.database, empty.workspace_id))


def free_name(connection: ServerConnection, path: Path, wanted: str | None) -> str:
    branches = [] if connection.is_uncreated else connection.call(workspaces.branches(connection.database))
    taken, stem = {branch.workspace for branch in branches}, wanted or names.derive(path.name)
    if wanted in taken:
        raise _taken(stem)
    return next(name for name in names.numbered(stem) if name not in taken)


def _taken(name: str) -> PgfsError:
    return PgfsError(f'There is a workspace named "{name}" already.', "give -w a new name, or leave it out")


def _require_movable(path: Path) -> None:
    """Refuses a path unless it is a directory that can be renamed and replaced by a mount."""
    if around := mount_table.containing(path):
        raise PgfsError(f"{path} is inside the pgfs mount at {around.path}.", "it is versioned already: pgfs status")
    if not os.path.lexists(path):
        raise PgfsError(f"{path} does not exist.", f"pgfs mount {quote(str(path))} starts an empty workspace there")
    if not path.is_dir():
        raise PgfsError(f"{path} is not a directory.", "name the project's directory")
    if config.home().is_relative_to(path):
        raise UsageError(f"pgfs keeps its own data in {config.home()}, inside {path}.", "adopt another directory")
    for part in (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]):
        if part.resolve().is_relative_to(path):
            raise UsageError(
                f"pgfs itself runs from {part}, and cannot serve the files that it needs to start.",
                f"install pgfs outside {path}",
            )
    for mounted in mount_table.table():
        if mounted.path.is_relative_to(path):
            raise PgfsError(
                f"{mounted.source} is mounted at {mounted.path}, which init would have to move.",
                "unmount it first, or copy the files with pgfs import",
            )
    parent = path.parent.stat()
    is_protected = parent.st_mode & 0o1000 and os.geteuid() not in (0, parent.st_uid, path.stat().st_uid)
    if is_protected or not os.access(path.parent, os.W_OK | os.X_OK):
        raise PgfsError(
            f"You may not rename {path}, so the original cannot be kept beside it.",
            "mount a directory of your own, and copy the files with pgfs import",
        )
    for name, use in ((limits.PAST_DIRECTORY, "shows its past"), (limits.LAYER_DIRECTORY, "keeps its sandbox's files")):
        if os.path.lexists(reserved := path / os.fsdecode(name)):
            raise PgfsError(f"{reserved} has the name under which a mount {use}.", "rename it")


def _require_no_writers(path: Path) -> None:
    if writers := [o for o in directory_users.of(path) if o.use == "writing" and not o.is_caller]:
        raise PgfsError(
            f"{writers[0].holder.path} is open for writing, and {directory_users.named(writers)} would go on writing "
            "to the original.",
            "stop that first, or use --force",
        )


def _require_no_workspace(path: Path) -> None:
    """Refuses to let files that were written to an unmounted mount point displace its workspace."""
    if record := registry.read(registry.key_of(path)):
        raise PgfsError(
            f"{path} belongs to {record.branch}, which is not mounted, and holds other files.",
            f"move them out and run pgfs mount {quote(str(path))}, or adopt them as a new workspace with --force",
        )
