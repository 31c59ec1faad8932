"""Stores the snapshots of attached databases in the tree, each by one edit of the actor `pgfs`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pgfs.api import identity
from pgfs.api.attached import moments, snapshots, triggers
from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle, writing_daemon
from pgfs.api.history import History
from pgfs.api.limits.disk_limit import DiskLimit
from pgfs.api.limits.ingestion import ingest_for
from pgfs.errors import PgfsError, of_system
from pgfs.history.edits.draft import Draft
from pgfs.model.databases import SERVER_ACTOR, SNAPSHOT, Snapshots
from pgfs.model.dsn import Dsn
from pgfs.model.operations import Caller
from pgfs.model.progress import unseen
from pgfs.transfer import directory_reader, overlay
from pgfs.transfer.source_items import Items
from pgfs.transfer.tally import Tally
from pgfs.util.text import hinted


def take_all(snapshotter: Snapshotter) -> Snapshots:
    """A failure is reported, and not raised."""
    done = Snapshots()
    for each in snapshotter.attached(snapshotter.view()).values():
        if each.is_replaced:
            continue
        try:
            url = snapshotter.url_of(each)
            done.settings[each.name] = url.settings
            take(snapshotter, each, url)
        except (PgfsError, OSError) as problem:
            error = of_system(problem) if isinstance(problem, OSError) else problem
            done.failures.append(hinted(f"Database {each.name} got no snapshot. {error.cause}", error.hint))
            snapshots.note_failure(each.attachment.address, error.cause)
    return done


def refreshed(snapshotter: Snapshotter, name: str) -> Attached:
    """Takes a snapshot if the database has changed, and returns the database as the head then has it."""
    snapshotter.workspace.flush()
    if attached := snapshotter.attached(snapshotter.view()).get(name):
        take(snapshotter, attached, snapshotter.url_of(attached))
    if not (attached := snapshotter.attached(snapshotter.view()).get(name)):
        raise PgfsError(f"{snapshotter.workspace.branch} has no attached database {name}.", "pgfs db list")
    return attached


def catch_up(history: History, name: str, *refs: str) -> None:
    """If the database is attached, takes the snapshot that one of these refs needs: of now, or of recent work's end."""
    if not (attached := moments.attached_at(history, history.version("now")).get(name)):
        return
    seen_at, branch = snapshots.note_of(attached.attachment.address).seen_at, history.branch
    ends = [m.at for ref in refs if (m := moments.of_ref(history, ref)) and m.is_end and m.branch == branch.name]
    if "now" not in refs and all(at and at.timestamp() <= seen_at for at in ends):
        return
    workspace = WorkspaceHandle(history.connection, branch, writing_daemon(branch))
    # The mount comes first, since it may remember a URL that this process lacks, as in a sandbox.
    if attached.is_replaced or not workspace.daemon() or triggers.take_snapshots(workspace):
        with Snapshotter(workspace) as snapshotter:
            refreshed(snapshotter, name)


def take(snapshotter: Snapshotter, attached: Attached, url: Dsn) -> None:
    """Makes sure that the branch's head has a snapshot of the database as it is now."""
    assert attached.manifest
    workspace, top = snapshotter.workspace, attached.top + b"/" + SNAPSHOT.encode()
    with snapshotter.dumped(attached, url, unless=attached.manifest.digest) as directory:
        if not directory:
            return
        with stored(workspace, directory, "The snapshot") as items:

            async def build(draft: Draft) -> None:
                if await draft.find(top):  # or it was detached meanwhile
                    for path in await draft.listing(top):
                        if path.removeprefix(top) not in items:
                            await draft.remove(path)
                    await overlay.lay_over(draft, top, items, unseen)

            with identity.as_caller(workspace.branch, Caller(SERVER_ACTOR, process="pgfs")):
                atomic_edit.apply(workspace, "edit", build, checks_policy=False)


@contextlib.contextmanager
def stored(workspace: WorkspaceHandle, directory: Path, what: str) -> Iterator[Items]:
    """Stores the content of a directory's files, for an edit within the block."""
    with workspace.connection.pinning(workspace.branch.workspace_id, None):
        with ingest_for(workspace, Tally("Storing", unseen), DiskLimit(workspace.connection, what)) as ingest:
            items = directory_reader.read(directory, ingest)[0]
        yield items
