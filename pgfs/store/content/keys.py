"""Creates, parses and finds encryption keys. No message here may quote a key."""

import os
import re
from pathlib import Path
from shlex import quote

import msgspec

from pgfs import config, extras
from pgfs.errors import LockedError, PgfsError, UsageError
from pgfs.model import paths
from pgfs.store import local_files

KEY, KEY_FILE = "PGFS_KEY", "PGFS_KEY_FILE"

_PREFIX = "pgfs-key-"
_TEXT = re.compile(_PREFIX + "([0-9a-f]{64})")
_SECRET_BYTES = 32
_MOST_FILE_BYTES = 4096
_TRANSIENT_PATHS = ("/dev/fd/", "/dev/stdin", "/proc/")


class Key(msgspec.Struct, frozen=True):
    secret: bytes
    source: str
    """The name of the file or variable that the key came from, for messages."""
    file: bytes | None = None
    """The file from which the key can be read again. None for a pipe or a variable."""

    def __repr__(self) -> str:
        return f"<the key in {self.source}>"


def require_library() -> None:
    """Call this before importing `encryption`, which needs an optional package."""
    with extras.needing("encryption"):
        import cryptography.hazmat.primitives.ciphers.aead  # noqa: F401


def file_named(name: str | os.PathLike[str], start: str | os.PathLike[str] = ".") -> Path:
    """The absolute path of a key file. It refuses a name that is itself a key, so that no message shows the key."""
    if _TEXT.search(os.fspath(name)):
        raise UsageError("A key was given in place of its file's name.", f"name the file, or put the key in {KEY}")
    if not os.fspath(name) or "\0" in os.fspath(name):
        raise UsageError("The key file's name is empty, or holds a zero byte.", "name a file from pgfs key create")
    return Path(start, name).absolute()


def create(file: Path) -> None:
    """Writes a new key file, and syncs it. A crash must not lose a key that content was encrypted with."""
    try:
        local_files.create(file, f"{_PREFIX}{os.urandom(_SECRET_BYTES).hex()}\n".encode())
        local_files.sync_names(file.parent)
    except FileExistsError:
        raise PgfsError(f"{file} exists, and is never overwritten.", "give a new name") from None
    except OSError as error:
        hint = "give a name in a directory of your own, on a disk with room"
        raise PgfsError(f"Cannot create {file}: {error.strerror}.", hint) from None


def read(file: Path) -> Key:
    try:
        with file.open("rb") as stream:
            text = stream.read(_MOST_FILE_BYTES).decode("ascii", "replace")
    except OSError as error:
        hint = f"put the key back there, or set {KEY_FILE} to where it is"
        raise LockedError(f"Cannot read the key file {file}: {error.strerror}.", hint) from None
    is_lasting = file.is_file() and not str(file).startswith(_TRANSIENT_PATHS)
    return _parse(text, paths.as_text(os.fsencode(file)), os.fsencode(file) if is_lasting else None)


def from_environment() -> Key | None:
    if name := os.environ.get(KEY_FILE):
        return read(file_named(name))
    return _parse(text, KEY, None) if (text := os.environ.get(KEY)) else None


def as_environment(key: Key) -> dict[str, str]:
    """The variables from which from_environment() gives this key."""
    return {KEY_FILE: os.fsdecode(key.file)} if key.file else {KEY_FILE: "", KEY: _PREFIX + key.secret.hex()}


def remember(workspace_uuid: str, key: Key) -> None:
    """Records that the workspace is encrypted, and the path of its key file if there is one, but never the key."""
    if is_known(workspace_uuid) and key.file in (None, _note(workspace_uuid).read_bytes()):
        return
    local_files.replace(config.private_directory("keys") / workspace_uuid, key.file or b"")


def is_known(workspace_uuid: str) -> bool:
    """Whether this machine has recorded that the workspace is encrypted."""
    return os.path.exists(_note(workspace_uuid))


def remembered(workspace_uuid: str) -> Path | None:
    """The path of the workspace's key file, if this machine has recorded one."""
    spelled = _note(workspace_uuid).read_bytes() if is_known(workspace_uuid) else b""
    return Path(os.fsdecode(spelled)) if spelled else None


def forgetting_command(workspace_uuid: str) -> str:
    """The shell command that deletes this machine's record of the workspace."""
    return f"rm {quote(str(_note(workspace_uuid)))}"


def _note(workspace_uuid: str) -> Path:
    return config.home() / "keys" / workspace_uuid


def _parse(text: str, source: str, file: bytes | None) -> Key:
    if not (match := _TEXT.fullmatch(text.strip())):
        raise LockedError(f"{source} does not hold a pgfs key.", "a key is the one line that pgfs key create writes")
    return Key(bytes.fromhex(match[1]), source, file)
