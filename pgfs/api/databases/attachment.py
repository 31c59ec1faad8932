"""Attaches a database that lives elsewhere."""

import posixpath
from collections.abc import Iterator

import msgspec

from pgfs.api import identity
from pgfs.api.attached import triggers
from pgfs.api.attached.snapshots import Attached, Snapshotter
from pgfs.api.databases import catalog
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import PgfsError, UsageError
from pgfs.model import databases, paths
from pgfs.model.databases import DEFAULT_VARIABLE, DEFINITION, Attachment, Definition, DevelopmentDatabase
from pgfs.model.paths import PathLike
from pgfs.model.versions import View
from pgfs.store.attached import urls
from pgfs.util import sizes

_ENV_FILES = (".env.local", ".env")


def attach_database(
    workspace: WorkspaceHandle,
    name: str,
    *,
    url_from: str = DEFAULT_VARIABLE,
    env_file: PathLike | None = None,
    max_size: int | str = databases.MAX_ATTACHED_BYTES,
    dry_run: bool = False,
) -> DevelopmentDatabase:
    """Protects a PostgreSQL database on another server with snapshots, and takes the first.

    Its URL is in the variable `url_from`, in the environment or else in `env_file`. By default that is the nearest
    .env.local or .env that has it. A database above `max_size`, such as "2GiB", is refused.
    """
    databases.validate_name(name)
    identity.forbid_in_sandbox("attach a database")
    workspace.require_writable()
    variable, history = catalog.free_variable(workspace, name, url_from), workspace.history()
    with Snapshotter(workspace) as snapshotter:
        view = snapshotter.view()
        files = [workspace.path(env_file)] if env_file is not None else list(_nearest_files(workspace.path(".")))
        file, text = _first_with(snapshotter, view, files, variable) or (files[-1], None)
        if text and not snapshotter.environment.get(variable):
            history.from_root().open("now", file)  # an agent gets no use of a file that it may not read
        if not (text := snapshotter.environment.get(variable) or text):
            raise UsageError(
                f"{variable} is neither in the environment nor in {file[1:]}.", "export it, or give --env-file FILE"
            )
        url = urls.parse(text, variable, snapshotter.environment)
        limit = sizes.parse(max_size) if isinstance(max_size, str) else max_size
        attachment = Attachment(urls.address_of(url), file, limit)
        if twin := next(
            (e for e in snapshotter.attached(view).values() if e.attachment.address == attachment.address), None
        ):
            raise PgfsError(f"{attachment.address} is attached already, as {twin.name}.", "pgfs db list")
        with snapshotter.dumped(Attached(name, variable, attachment, view), url) as dump:
            assert dump
            major, version = workspace.connection.call(snapshotter.probe(url).facts()).postgresql, None
            (dump.parent / DEFINITION).write_bytes(msgspec.json.encode(Definition(variable, major, attachment)))
            if not dry_run:
                version = catalog.add_directory(workspace, name, dump.parent)
    if not dry_run and workspace.daemon():
        triggers.take_snapshots(workspace)  # so that the mount has the URL for savepoints that have no caller
    return DevelopmentDatabase(name, variable, major, False, version, dry_run, str(attachment.address))


def _nearest_files(directory: str) -> Iterator[str]:
    for above in paths.upwards(paths.in_tree(directory)):
        yield from (posixpath.join(paths.as_text(above) or "/", name) for name in _ENV_FILES)


def _first_with(snapshotter: Snapshotter, view: View, files: list[str], variable: str) -> tuple[str, str] | None:
    return next(((file, text) for file in files if (text := snapshotter.in_env_file(view, file, variable))), None)
