"""Backs a whole workspace up, verifies backups, and restores them."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from pgfs.api import locating
from pgfs.api.connection import Connection
from pgfs.api.workspace import Workspace
from pgfs.errors import DamageError, PgfsError, UsageError
from pgfs.history import check
from pgfs.model import names, sizes
from pgfs.model.backups import Backup, RestoredBackup
from pgfs.model.progress import Show, unseen
from pgfs.store import buckets
from pgfs.store.connecting import describe
from pgfs.store.database import is_about_values
from pgfs.store.snapshots import Snapshot
from pgfs.transfer.backup import dumping, files, loading, records
from pgfs.transfer.backup.files import Source as Source
from pgfs.transfer.backup.frames import ANOTHER_COPY, Reader, Writer


def create(
    workspace: Workspace, destination: Source, *, since: Source | None = None, progress: Show = unseen
) -> Backup:
    """Writes all branches with their history to a new file or a stream. With `since`, only what that backup lacks."""
    connection, branch = workspace.connection, workspace.branch
    _require_outside(workspace, destination)
    with files.writing(destination) as file:
        earlier = None if since is None else _header_of_whole(since, progress)
        workspace.settle()
        with _keeping_objects(workspace), _snapshot(connection, read_only=True) as snapshot:
            header = connection.call(dumping.describe(snapshot, branch, earlier))
            connection.call(dumping.require_chunks(snapshot, branch.workspace_id, earlier))
            writer = Writer(file, files.path_of(destination), header)
            for page in dumping.pages(connection, snapshot, branch.workspace_id, header, earlier):
                records.require_sound_chunks(header, page, f"workspace {header.name}", "pgfs check")
                writer.add(page)
                progress(f"Writing: {sizes.spell(writer.bytes)}")
        writer.finish()
    return writer.report()


def verify(*sources: Source, progress: Show = unseen) -> list[Backup]:
    """Reads backups to their ends, without a database. Each must follow the one before it."""
    with files.reading(sources) as readers:
        for reader in readers:
            for page in _pages(reader, "Verifying", progress):
                records.require_sound_chunks(reader.header, page, reader.name, ANOTHER_COPY)
        return [reader.report() for reader in readers]


def restore(connection: Connection, sources: Sequence[Source], name: str | None, progress: Show) -> RestoredBackup:
    with files.reading(sources) as readers:
        return load(connection, readers, readers[-1].header.name if name is None else name, progress)


def load(
    connection: Connection, readers: Sequence[Reader], name: str, progress: Show, is_scratch: bool = False
) -> RestoredBackup:
    names.validate(name, "workspace")
    if since := readers[0].header.since:
        raise PgfsError(
            f"{readers[0].name} is an increment, and backup {since}, which it follows, is missing.",
            "give the full backup and every increment, oldest first",
        )
    with _blaming_backup(), _snapshot(connection, read_only=False) as snapshot:
        call, loader = connection.call, loading.Loader(snapshot)
        call(loading.require_known(snapshot, readers))
        call(loader.create(readers[-1].header, name, is_scratch))
        for reader in readers:
            if reader.header.since:
                call(loader.make_room(reader.header))
            for page in _pages(reader, "Restoring", progress):
                call(loader.add(reader.header, page))
        found = call(check.check(snapshot, call(loader.finish(name)), None, progress))
        if not found.ok:
            raise DamageError(
                f"The backed-up workspace fails its check, so nothing was restored: {found.problems[0].detail}",
                "restore an earlier backup; pgfs check on the original lists every problem",
            )
        call(snapshot.commit())
    return RestoredBackup(name, [reader.report() for reader in readers], found)


@contextlib.contextmanager
def _blaming_backup() -> Iterator[None]:
    try:
        yield
    except PgfsError as error:
        if not (error.__cause__ and is_about_values(error)):
            raise
        cause = f"The backup has rows that no workspace can hold, so nothing was restored: {describe(error.__cause__)}."
        raise DamageError(cause, ANOTHER_COPY) from None


def _pages(reader: Reader, verb: str, progress: Show) -> Iterator[records.Rows]:
    for page in reader.pages():
        progress(f"{verb}: {sizes.spell(reader.bytes)}")
        yield page


def _header_of_whole(source: Source, progress: Show) -> records.Header:
    """An increment to a damaged backup could never be restored."""
    with files.reading([source]) as (reader,):
        for _ in _pages(reader, "Verifying the earlier backup", progress):
            continue
        return reader.header


def _require_outside(workspace: Workspace, destination: Source) -> None:
    if isinstance(destination, str | os.PathLike):
        location = locating.locate(locating.absolute(destination).parent)
        if location and location.record.branch.workspace_key == workspace.branch.workspace_key:
            raise UsageError(
                f"{files.path_of(destination)} is inside the workspace, and would be lost with it.",
                f"give a file outside {location.top}",
            )


@contextlib.contextmanager
def _keeping_objects(workspace: Workspace) -> Iterator[None]:
    connection, held = workspace.connection, contextlib.AsyncExitStack()
    connection.call(
        held.enter_async_context(buckets.keeping_objects(connection.database, workspace.branch.workspace_id))
    )
    try:
        yield
    finally:
        connection.call(held.aclose())


@contextlib.contextmanager
def _snapshot(connection: Connection, read_only: bool) -> Iterator[Snapshot]:
    snapshot = Snapshot(connection.database.dsn, read_only)
    try:
        connection.call(snapshot.begin())
        yield snapshot
    finally:
        connection.call(snapshot.close())
