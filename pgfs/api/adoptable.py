"""What init refuses, before it has changed anything."""

import os
import sys
from pathlib import Path
from shlex import quote

from pgfs import config
from pgfs.daemon import mountpoints, registry
from pgfs.errors import PgfsError, UsageError
from pgfs.model import limits
from pgfs.transfer import occupants


def require_movable(path: Path) -> None:
    """It is a directory that can be renamed, and that a mount can stand in for."""
    if around := mountpoints.containing(path):
        raise PgfsError(f"{path} is inside the pgfs mount at {around.path}.", "it is versioned already: pgfs status")
    if not os.path.lexists(path):
        raise PgfsError(f"{path} does not exist.", f"pgfs mount {quote(str(path))} starts an empty workspace there")
    if not path.is_dir():
        raise PgfsError(f"{path} is not a directory.", "name the project's directory")
    if config.home().is_relative_to(path):
        raise UsageError(f"pgfs keeps its own data in {config.home()}, inside {path}.", "adopt another directory")
    for part in (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent.parent):
        if part.resolve().is_relative_to(path):
            raise UsageError(
                f"pgfs itself runs from {part}, and cannot serve the files that it needs to start.",
                f"install pgfs outside {path}",
            )
    for mounted in mountpoints.table():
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


def require_no_writers(path: Path) -> None:
    if writers := [o for o in occupants.of(path) if o.use == "writing" and not o.is_caller]:
        raise PgfsError(
            f"{writers[0].holder.path} is open for writing, and {occupants.named(writers)} would go on writing "
            "to the original.",
            "stop that first, or use --force",
        )


def require_no_workspace(path: Path) -> None:
    """Files that land in a mount point while it is unmounted would take the place of its workspace."""
    if record := registry.read(registry.key_of(path)):
        raise PgfsError(
            f"{path} belongs to {record.branch}, which is not mounted, and holds other files.",
            f"move them out and run pgfs mount {quote(str(path))}, or adopt them as a new workspace with --force",
        )
