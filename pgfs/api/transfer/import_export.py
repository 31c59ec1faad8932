"""Imports and exports whole trees, without going through a mount."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pgfs.api import discovery
from pgfs.api.edits import atomic_edit
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.limits.disk_limit import DiskLimit, SizeEstimate
from pgfs.api.limits.ingestion import ingest_for, ingest_into
from pgfs.errors import PgfsError, UsageError
from pgfs.history.edits.draft import Draft
from pgfs.history.trees import thinned_files, tree_reader
from pgfs.model import paths
from pgfs.model.changes import Edit
from pgfs.model.edits import Programs, programs_option
from pgfs.model.left_out import LeftOut
from pgfs.model.operations import Kind
from pgfs.model.paths import PathLike
from pgfs.model.progress import Show, unseen
from pgfs.model.transfers import Export, Import
from pgfs.store.content import keyring
from pgfs.store.private_server.disk_space import on_disk
from pgfs.store.trees import Trees
from pgfs.transfer import directory_reader, durable_io, overlay
from pgfs.transfer.directory_cursor import file_error
from pgfs.transfer.directory_writer import DirectoryWriter
from pgfs.transfer.ingest import Ingest
from pgfs.transfer.source_items import Items
from pgfs.transfer.stored_tree import StoredTree
from pgfs.transfer.tally import Tally
from pgfs.transfer.tar import compression, tar_reader, tar_writer


def import_(
    workspace: WorkspaceHandle,
    source: PathLike | IO[bytes],
    path: PathLike | None = None,
    *,
    stop_programs: bool = False,
    force: bool = False,
    dry_run: bool = False,
    progress: Show = unseen,
) -> Import:
    """Copies a directory, a tar file or a tar stream into the tree's root, or into the directory at `path`.

    The import is one edit, so all of it happens or none. Files that the source lacks stay.
    """
    programs = programs_option(stop_programs, force)
    workspace.require_writable()
    top = b"" if path is None else paths.in_tree(workspace.path(path))
    return copy_in(workspace, "import", source, progress, top, dry_run, programs)


def copy_in(
    workspace: WorkspaceHandle,
    kind: Kind,
    source: PathLike | IO[bytes],
    progress: Show,
    top: bytes = b"",
    dry_run: bool = False,
    programs: Programs = "refuse",
) -> Import:
    connection, number, tally = workspace.connection, workspace.branch.workspace_id, Tally("Reading", progress)
    limit, estimate = DiskLimit(connection, "The import"), SizeEstimate(connection, number)

    def measure(tally: Tally) -> Items:
        items = _read(source, ingest_into(workspace, tally, estimate.add if limit.applies else lambda *_: None))
        limit.require(estimate.size(len(items)))
        return items

    if dry_run:
        items = measure(tally)
        edit = commit(workspace, kind, items, top, progress, dry_run, programs)
    else:
        limit.check([source], lambda: measure(Tally("Measuring", progress)))
        with limit.cleaning_up(number), connection.pinning(number, None):
            items = _read(source, ingest_for(workspace, tally, limit))
            limit.admit(on_disk(0, len(items)))
            edit = commit(workspace, kind, items, top, progress, dry_run, programs)
    return Import(len(items.keys() - {b""}), size_of(items), edit, tally.omissions(), dry_run)


def _read(source: PathLike | IO[bytes], ingest: Ingest) -> Items:
    with ingest:
        if not isinstance(source, str | os.PathLike):
            return tar_reader.read(source, ingest)
        if os.path.isdir(source):
            return directory_reader.read(Path(source), ingest)[0]
        with _opened(Path(source)) as stream:
            return tar_reader.read(stream, ingest)


def export(
    history: History,
    ref: str,
    destination: PathLike | IO[bytes],
    path: PathLike | None = None,
    *,
    progress: Show = unseen,
) -> Export:
    """Writes the tree at `ref`, or its directory at `path`. It never overwrites a file.

    The destination is a stream for a tar archive, a new file with a tar archive's suffix, or a new or empty directory.
    """
    version, tally = history.version(ref), Tally("Writing", progress)
    with history.connection.pinning(history.branch.workspace_id, version):
        tree = stored_tree(history, version, top := "/" if path is None else history.tree_path(path), ref)
        if not stat.S_ISDIR(tree.entries[0].attributes.mode):
            raise UsageError(f"{path} is not a directory in {ref}.", "pgfs cat REF PATH prints a file")
        require_readable(history, tree, top, "export")
        left = _leave_out_thinned(history, version, tree, top)
        if isinstance(destination, str | os.PathLike):
            _export_to(tree, discovery.absolute(destination), tally)
        else:
            tar_writer.write(tree, destination, tally)
            destination.flush()
    return Export(str(version), len(tree.entries) - 1, tree.size, tally.omissions(), left.warnings(), left.spelled())


def _leave_out_thinned(history: History, version: int, tree: StoredTree, path: str) -> LeftOut:
    connection, workspace, top = history.connection, history.branch.workspace_id, paths.in_tree(path)
    view = connection.call(Trees(connection.database, workspace).view(version))
    left = connection.call(thinned_files.of_tree(connection.database, workspace, view, top)).without_databases()
    if top in left:  # the user asked for this directory, so export whatever is left of it
        left = LeftOut(left.files)
    if left:
        tree.leave_out(lambda below: top + below in left)
    return left


def stored_tree(history: History, version: int, path: str = "/", ref: str = "now") -> StoredTree:
    connection, workspace = history.connection, history.branch.workspace_id
    connection.call(keyring.unlocked(connection.database, workspace))
    trees = Trees(connection.database, workspace)
    view = connection.call(trees.view(version))
    return StoredTree(connection, workspace, view, *connection.call(tree_reader.locate(trees, view, path, ref)))


def require_readable(history: History, tree: StoredTree, top: str, action: str) -> None:
    if check := history.read_check:
        files, start = (entry for entry in tree.entries if stat.S_ISREG(entry.attributes.mode)), paths.in_tree(top)
        history.connection.call(check.require(action, {e.inode: paths.spelled(start + e.path) for e in files}))


def commit(
    workspace: WorkspaceHandle,
    kind: Kind,
    items: Items,
    top: bytes,
    progress: Show,
    dry_run: bool = False,
    programs: Programs = "refuse",
) -> Edit:
    """Commits the items as one edit. An init also removes the files that are not among them."""

    async def build(draft: Draft) -> None:
        if kind == "init":
            await overlay.remove_others(draft, items)
        await overlay.lay_over(draft, top, items, progress)
        progress(f"Committing {len(draft.operations):,} operations")

    return atomic_edit.apply(workspace, kind, build, dry_run, programs=programs)


def size_of(items: Items) -> int:
    return sum({item.identity: item.attributes.size for item in items.values() if item.body is not None}.values())


def _export_to(tree: StoredTree, place: Path, tally: Tally) -> None:
    suffix = next((suffix for suffix in compression.SUFFIXES if place.name.endswith(suffix)), None)
    try:
        if place.is_dir() and durable_io.is_empty(place):
            _fill(tree, place, tally)
            return
        if os.path.lexists(place):
            raise PgfsError(
                f"{place} {'is not empty' if place.is_dir() else 'exists'}, so nothing was exported.",
                "give a new name, or an empty directory",
            )
        place.parent.mkdir(parents=True, exist_ok=True)
        with _appearing_whole(place) as draft:
            if suffix is None:
                draft.mkdir(0o700)
                _write_directory(tree, draft, tally, is_private=True)
            else:
                _write_archive(tree, draft, compression.SUFFIXES[suffix], tally)
    except OSError as error:
        raise file_error("write", place, b"", error, "give another destination") from None


def _fill(tree: StoredTree, place: Path, tally: Tally) -> None:
    """An existing directory may be a mount point or a program's current directory, so it is filled in place."""
    try:
        _write_directory(tree, place, tally)
    except PgfsError as error:
        raise type(error)(error.cause, f"{place} has only a part of the tree, so empty it; {error.hint}") from None


def _write_directory(tree: StoredTree, place: Path, tally: Tally, is_private: bool = False) -> None:
    writer = DirectoryWriter(tree, place, tally)
    writer.write(finishes_files=is_private)
    writer.finish()


def _write_archive(tree: StoredTree, place: Path, kind: str | None, tally: Tally) -> None:
    with (
        place.open("xb", 1 << 20) as file,
        contextlib.nullcontext(file) if kind is None else compression.wrap(kind, file, "wb") as stream,
    ):
        tar_writer.write(tree, stream, tally)


@contextlib.contextmanager
def _appearing_whole(place: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `place` when the block succeeds."""
    draft = durable_io.temporary_sibling(place)
    try:
        yield draft
        durable_io.rename_no_replace(draft, place)
    except BaseException:
        with contextlib.suppress(OSError):
            durable_io.remove_tree(draft) if draft.is_dir() else draft.unlink()
        raise


def _opened(source: Path) -> IO[bytes]:
    try:
        return source.open("rb")
    except OSError as error:
        raise file_error("read", source, b"", error, "name a directory or a tar archive") from None
