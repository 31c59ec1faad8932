"""Creates, verifies and restores backups of a whole workspace."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import msgspec

from pgfs.api import discovery, read_checks
from pgfs.api.connection import ServerConnection
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.limits.disk_limit import DiskLimit, SizeEstimate
from pgfs.errors import DamageError, PgfsError, UsageError
from pgfs.history import check
from pgfs.model import backups, names
from pgfs.model.backups import Backup, IncompleteBackupError, RestoredBackup, RestorePlan
from pgfs.model.checks import Problem
from pgfs.model.progress import Show, unseen
from pgfs.store.content import chunks
from pgfs.store.objects import buckets
from pgfs.store.pg.database import is_about_values
from pgfs.store.pg.hosts import describe
from pgfs.store.pg.snapshots import Snapshot
from pgfs.store.private_server.disk_space import on_disk
from pgfs.transfer.backup import damage, dumper, locations, records
from pgfs.transfer.backup.frames import ANOTHER_COPY, FrameReader, FrameWriter
from pgfs.transfer.backup.loader import BackupLoader, require_known
from pgfs.transfer.backup.locations import Source as Source
from pgfs.upkeep.gc import ages
from pgfs.util import sizes
from pgfs.util.overlap import one_ahead

_REPAIR = "keep any earlier backup that has them; pgfs purge PATH gives a file up, and the next full backup is whole"
_ROWS_PER_OPERATION = 4


def create(
    workspace: WorkspaceHandle, destination: Source, *, since: Source | None = None, progress: Show = unseen
) -> Backup:
    """Writes all branches with their history to a new file or a stream. With `since`, writes only what that backup
    lacks.

    If chunks are missing or damaged, it writes everything else, and then raises IncompleteBackupError.
    """
    connection, branch = workspace.connection, workspace.branch
    read_checks.require_all(connection, branch, workspace.caller, "make a backup")
    _require_outside(workspace, destination)
    with locations.writing(destination) as file:
        earlier, end = (None, records.Trailer({})) if since is None else _read_whole(since, progress)
        workspace.flush()
        with _keeping_objects(workspace), _snapshot(connection, read_only=True) as snapshot:
            header = connection.call(dumper.describe(snapshot, branch, earlier))
            lacking = {*end.lacking, *connection.call(dumper.missing_chunks(snapshot, branch.workspace_id, earlier))}
            writer = FrameWriter(file, locations.path_of(destination), header)
            for page in one_ahead(dumper.pages(connection, snapshot, branch.workspace_id, header, earlier, lacking)):
                writer.add(page)
                progress(f"Writing: {sizes.spell(writer.bytes)}")
            users = connection.call(damage.users_of(snapshot, branch.workspace_id, lacking))
        # A restore brings back files that gc has removed since the earlier backup, and their chunks are still missing.
        needed = set[bytes]().union(*users.values())
        inherited = lacking.intersection(end.lacking) - needed
        former = [msgspec.structs.replace(each, present=False) for each in end.damaged if inherited]
        writer.finish(needed | inherited, damage.in_order([*users, *former]))
    if (done := writer.report()).damaged:
        raise IncompleteBackupError(f"The backup was written, but {backups.lacking(done.damaged)}.", _REPAIR, done)
    return done


def verify(*sources: Source, progress: Show = unseen) -> list[Backup]:
    """Reads and checks whole backups, without a database. Each must follow the one before it."""
    with locations.reading(sources) as readers:
        for reader in readers:
            for page in _pages(reader, "Verifying", progress):
                records.require_sound_chunks(reader.header, page, reader.name, ANOTHER_COPY)
    found = [reader.report() for reader in readers]
    if damaged := found[-1].damaged:
        raise IncompleteBackupError(
            f"{readers[-1].name} can be restored, but {backups.lacking(damaged)}.", _REPAIR, found
        )
    return found


def plan_restore(
    connection: ServerConnection, sources: Sequence[Source], name: str | None, progress: Show
) -> RestorePlan:
    """A restore's dry run. It refuses everything that a restore would, except for failing the final check."""
    estimate, rows = SizeEstimate(connection), 0
    with locations.reading(sources) as readers:
        name = readers[-1].header.name if name is None else name
        _require_restorable(readers, name)
        if not connection.is_uncreated:
            with _blaming_backup(), _snapshot(connection, read_only=False) as snapshot:  # which is not committed
                connection.call(require_known(snapshot, readers))
                connection.call(BackupLoader(snapshot).create(readers[-1].header, name, is_scratch=False))
        for reader in readers:
            for page in _pages(reader, "Measuring", progress):
                estimate.add(content := records.chunks_in(reader.header, page))
                rows += len(page.rows) - len(content)
    DiskLimit(connection, "The restore").require(size := estimate.size(rows // _ROWS_PER_OPERATION))
    return RestorePlan(name, [reader.report() for reader in readers], size)


def restore(
    connection: ServerConnection, sources: Sequence[Source], name: str | None, progress: Show
) -> RestoredBackup:
    DiskLimit(connection, "The restore").check(sources, lambda: plan_restore(connection, sources, name, progress))
    with locations.reading(sources) as readers:
        done = load(connection, readers, readers[-1].header.name if name is None else name, progress)
    if done.damaged:
        cause = f"Workspace {done.workspace} was restored, but {backups.lacking(done.damaged)}."
        raise IncompleteBackupError(cause, "reading those fails; take them from another copy, or delete them", done)
    return done


def load(
    connection: ServerConnection, readers: Sequence[FrameReader], name: str, progress: Show, is_scratch: bool = False
) -> RestoredBackup:
    _require_restorable(readers, name)
    limit = DiskLimit(connection, "The restore")
    with limit.cleaning_up(), _blaming_backup(), _snapshot(connection, read_only=False) as snapshot:
        call, loader = connection.call, BackupLoader(snapshot)
        call(require_known(snapshot, readers))
        call(loader.create(readers[-1].header, name, is_scratch))
        for reader in readers:
            if reader.header.since:
                call(loader.start_increment(reader.header))
            for page in _pages(reader, "Restoring", progress):
                limit.admit(on_disk(sum(map(len, records.chunks_in(reader.header, page).values()))))
                call(loader.add(reader.header, page))
        branch, lacking = call(loader.finish(name)), set(readers[-1].trailer.lacking)
        found = call(check.check(snapshot, branch, None, progress, lacking))
        if not found.ok:
            raise DamageError(
                f"The backed-up workspace fails its check, so nothing was restored: {found.problems[0].detail}",
                "restore an earlier backup; pgfs check on the original lists every problem",
            )
        lacking = call(chunks.lacking(snapshot, branch.workspace_id, lacking))
        damaged = damage.in_order(call(damage.users_of(snapshot, branch.workspace_id, lacking)))
        call(ages.note_restore(snapshot, branch.workspace_id))
        call(snapshot.commit())
    problems = [Problem("chunk", f"A chunk of {file} is missing.") for file in damaged]
    found = msgspec.structs.replace(
        found, ok=not problems, problem_count=len(problems), problems=problems[: check.MAX_PROBLEMS]
    )
    return RestoredBackup(name, [reader.report() for reader in readers], found, damaged)


def _require_restorable(readers: Sequence[FrameReader], name: str) -> None:
    names.validate(name, "workspace")
    if since := readers[0].header.since:
        raise PgfsError(
            f"{readers[0].name} is incremental, and backup {since}, which it follows, is missing.",
            "give the full backup and every incremental backup, oldest first",
        )


@contextlib.contextmanager
def _blaming_backup() -> Iterator[None]:
    """Reports rows that the database rejects as damage to the backup."""
    try:
        yield
    except PgfsError as error:
        if not (error.__cause__ and is_about_values(error)):
            raise
        cause = f"The backup has rows that no workspace can hold, so nothing was restored: {describe(error.__cause__)}."
        raise DamageError(cause, ANOTHER_COPY) from None


def _pages(reader: FrameReader, verb: str, progress: Show) -> Iterator[records.Rows]:
    for page in reader.pages():
        progress(f"{verb}: {sizes.spell(reader.bytes)}")
        yield page


def _read_whole(source: Source, progress: Show) -> tuple[records.Header, records.Trailer]:
    """Verifies the earlier backup, since an incremental backup on top of a damaged one could never be restored."""
    with locations.reading([source]) as (reader,):
        for _ in _pages(reader, "Verifying the earlier backup", progress):
            continue
        return reader.header, reader.trailer


def _require_outside(workspace: WorkspaceHandle, destination: Source) -> None:
    if isinstance(destination, str | os.PathLike):
        location = discovery.locate(discovery.absolute(destination).parent)
        if location and location.record.branch.workspace_key == workspace.branch.workspace_key:
            raise UsageError(
                f"{locations.path_of(destination)} is inside the workspace, and would be lost with it.",
                f"give a file outside {location.top}",
            )


@contextlib.contextmanager
def _keeping_objects(workspace: WorkspaceHandle) -> Iterator[None]:
    connection, held = workspace.connection, contextlib.AsyncExitStack()
    connection.call(
        held.enter_async_context(buckets.keeping_objects(connection.database, workspace.branch.workspace_id))
    )
    try:
        yield
    finally:
        connection.call(held.aclose())


@contextlib.contextmanager
def _snapshot(connection: ServerConnection, read_only: bool) -> Iterator[Snapshot]:
    snapshot = Snapshot(connection.database.dsn, read_only)
    try:
        connection.call(snapshot.begin())
        yield snapshot
    finally:
        connection.call(snapshot.close())
