"""The registry of this user's mount points, mounted now or earlier. Each has a directory in PGFS_HOME/mounts."""

import hashlib
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import msgspec

from pgfs import config
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.store import local_files
from pgfs.store.locks import locked
from pgfs.util.decoding import UNREADABLE


class Record(msgspec.Struct, frozen=True):
    """What is mounted at a path, and how. It is stored as mount.json, so other releases read it too."""

    spelled_path: str
    branch: Branch
    server: str | None
    """The DSN without its password; None for the private server."""
    at: int | None = None
    """The version, for a mount of the past."""
    options: tuple[str, ...] = ()
    limits: config.Limits = msgspec.field(default_factory=config.Limits)
    wanted: bool = False
    """Set until the user unmounts it, so that `mount --all` mounts it again."""
    private: bool = False
    """A temporary mount that `pgfs run` has made for itself."""
    read_only: bool = False
    """It follows the branch, and never writes it."""

    @property
    def writes(self) -> bool:
        return self.at is None and not self.read_only

    @property
    def identity(self) -> str:
        """Names the mount uniquely among those of all machines."""
        return _digest(Path(os.uname().nodename, str(config.home())[1:], self.key))

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(paths.as_bytes(self.spelled_path)))

    @property
    def key(self) -> str:
        return key_of(self.path, self.at is not None)

    @property
    def directory(self) -> Path:
        return config.home() / "mounts" / self.key

    @property
    def log(self) -> Path:
        return self.directory / "daemon.log"

    @property
    def ending(self) -> Path:
        """The file in which the holder says why it has given up on the mount."""
        return self.directory / "ended"

    def why_ended(self) -> str | None:
        with suppress(OSError):
            return paths.as_text(self.ending.read_bytes())
        return None


def key_of(path: Path, past: bool = False) -> str:
    """A mount of the past has its own key, so that it does not overwrite the record of the directory's workspace."""
    return _digest(path) + "-past" * past


def source_prefix() -> str:
    """The kernel's table names a mount by this prefix and its key. The prefix differs for each PGFS_HOME."""
    return f"pgfs:{_digest(config.home())[:8]}:"


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def directory_of(key: str) -> Path:
    directory = config.private_directory("mounts") / key
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def turn_at(path: Path) -> AbstractContextManager[None]:
    """The lock to hold while mounting at a path, or changing its records."""
    return locked(config.private_directory("mounts") / f"{key_of(path)}.lock")


def read(key: str) -> Record | None:
    try:
        return local_files.read_json(config.home() / "mounts" / key / "mount.json", Record)
    except (FileNotFoundError, NotADirectoryError, *UNREADABLE):  # the mount point then counts as new
        return None


def write(record: Record) -> None:
    local_files.replace(directory_of(record.key) / "mount.json", msgspec.json.encode(record))
    local_files.sync_names(record.directory.parent)


def note_failing_closed(record: Record, fails_closed: bool, directory: Path | None = None) -> None:
    """Keeps the policy's `fail_closed` in a file, since the hooks need it when the daemon is gone."""
    marker = (directory or record.directory) / "fail-closed"
    if fails_closed:
        content = os.fsencode(record.path) + b"\n"
        if not marker.exists() or marker.read_bytes() != content:  # a takeover may find the disk full
            marker.write_bytes(content)
    else:
        marker.unlink(missing_ok=True)


def forget(key: str) -> None:
    """Removes a mount point's record and logs. It must not be mounted."""
    import shutil  # every command needs this module, and few need that

    directory = config.home() / "mounts" / key
    (directory / "mount.json").unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)


def records() -> list[Record]:
    """Leaves out those that a newer pgfs wrote, as if they were another machine's.

    Two installations may share a home.
    """
    found = []
    for key in _keys():
        with suppress(local_files.NewerFormatError):
            found.append(read(key))
    return sorted(filter(None, found), key=lambda record: record.spelled_path)


def require_known() -> None:
    """Raises if a newer pgfs wrote one of the records. For commands that must not leave out any mount."""
    for key in _keys():
        read(key)


def _keys() -> list[str]:
    top = f"{config.home()}/mounts"
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [key for key in os.listdir(top) if os.path.exists(f"{top}/{key}/mount.json")]
    return []
