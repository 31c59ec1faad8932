"""Records how far the last `init` or `eject` of a directory got, so that the next run can finish or undo it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from pgfs import config
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.transfers import Move
from pgfs.store import local_files
from pgfs.store.locks import try_lock
from pgfs.util.decoding import UNREADABLE


class ResumeState(msgspec.Struct):
    """The content of PGFS_HOME/moves/KEY.json. It is saved before each step that a later run may have to undo.

    The field names are a stored format.
    """

    kind: Literal["init", "eject"]
    raw_path: bytes
    raw_aside: bytes
    """Where init moves the original directory, or where eject writes its copy."""
    server: str | None
    workspace: str | None = None
    """The name of the workspace that init is about to create."""
    branch: Branch | None = None
    pid: int = msgspec.field(default_factory=os.getpid)
    inode: int | None = None
    """The inode number of init's original or eject's copy. After a crash, it shows whether the rename happened."""
    verified: Move | None = None
    """The command's report. It is set once the copy has been verified."""
    is_done: bool = False

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.raw_path))

    @property
    def aside(self) -> Path:
        return Path(os.fsdecode(self.raw_aside))

    def is_at(self, place: Path) -> bool:
        """Whether init's original or eject's copy is at that path now. Nothing may be mounted there."""
        try:
            return os.lstat(place).st_ino == self.inode
        except (FileNotFoundError, NotADirectoryError):
            return False

    def save(self) -> None:
        local_files.replace(_file(self.path, ".json"), msgspec.json.encode(self))

    def drop(self) -> None:
        _file(self.path, ".json").unlink(missing_ok=True)


def read(path: Path) -> ResumeState | None:
    return _decode(_file(path, ".json"))


def of_original(path: Path) -> ResumeState | None:
    """The state of the init that moved its original directory to `path`, if there was one.

    A shell that was inside the project is in that directory afterwards, and may run `pgfs init` again from there.
    """
    found = map(_decode, config.home().glob("moves/*.json"))
    return next((p for p in found if p and p.kind == "init" and p.aside == path and p.is_at(path)), None)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Locks out any other init or eject of the directory."""
    lock = try_lock(_file(path, ".lock"))
    if lock is None:
        raise PgfsError(f"Another pgfs init or eject of {path} is running.", "wait for it to end")
    try:
        yield
    finally:
        os.close(lock)


def _decode(file: Path) -> ResumeState | None:
    try:
        return local_files.read_json(file, ResumeState)
    except FileNotFoundError:
        return None
    except UNREADABLE:
        raise PgfsError(f"{file} is damaged.", "delete it; it holds none of your files") from None


def _file(path: Path, suffix: str) -> Path:
    return config.private_directory("moves") / (hashlib.sha256(os.fsencode(path)).hexdigest()[:16] + suffix)
