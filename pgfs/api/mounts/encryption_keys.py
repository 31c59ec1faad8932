"""Creates encryption keys, and finds the key that a mount needs."""

import os
from pathlib import Path

from pgfs.api import discovery
from pgfs.api.connection import ServerConnection
from pgfs.daemon import mount_table
from pgfs.errors import PgfsError, UsageError
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.paths import PathLike
from pgfs.store.content import keyring, keys
from pgfs.store.content.keys import Key


def create_key(file: PathLike) -> str:
    """Writes a new key to a new file that only its owner may read, and returns the file's path.

    Keep a copy elsewhere: without the key, nobody can read what was encrypted with it.
    """
    path = keys.file_named(file)
    _require_outside(path, None)
    keys.create(path)
    return paths.from_disk(path)


def chosen_key(top: Path, encrypt: bool, key_file: PathLike | None, start: PathLike = ".") -> Key | None:
    """The key that the options ask for, for a mount at `top`. None if they ask for none."""
    if encrypt or key_file is not None:
        keys.require_library()
    if key_file is not None:
        _require_outside(file := keys.file_named(key_file, start), top)
        return keys.read(file)
    if not encrypt:
        return None
    if (key := keys.from_environment()) is None:
        raise UsageError("--encrypt needs a key.", "make one with pgfs key create FILE, and add --key-file FILE")
    _require_key_outside(key, top)
    return key


def unlock(connection: ServerConnection, branch: Branch, top: Path, chosen: Key | None = None) -> Key | None:
    """The key for a mount at `top`, or None if the workspace is not encrypted. The key's file is remembered."""
    if chosen:
        keyring.use(connection.database, chosen)
    cipher = connection.call(keyring.unlocked(connection.database, branch.workspace_id))
    if cipher.key:
        _require_key_outside(cipher.key, top)
        keys.remember(branch.workspace_uuid, cipher.key)
    elif chosen:
        raise not_encrypted(branch)
    return cipher.key


def use_key_file(connection: ServerConnection, branch: Branch, key_file: PathLike) -> None:
    keyring.use(connection.database, keys.read(keys.file_named(key_file)))
    if not connection.call(keyring.unlocked(connection.database, branch.workspace_id)).is_encrypted:
        raise not_encrypted(branch)


def use_remembered_key(connection: ServerConnection, branch: Branch) -> None:
    """Uses the key file of the workspace's last mount, since the environment can name only one workspace's key."""
    if (file := keys.remembered(branch.workspace_uuid)) and os.path.exists(file):
        keyring.use(connection.database, keys.read(file))


def not_encrypted(branch: Branch) -> PgfsError:
    return UsageError(
        f"Workspace {branch.workspace} is not encrypted, and only a new one can be.",
        "pgfs mount NEW-DIR --encrypt --key-file FILE makes one, and pgfs import fills it",
    )


def needs_encrypt() -> PgfsError:
    return UsageError("A new workspace takes a key only if it is to be encrypted.", "add --encrypt")


def _require_key_outside(key: Key, top: Path) -> None:
    if key.file:
        _require_outside(Path(os.fsdecode(key.file)), top)


def _require_outside(file: Path, top: Path | None) -> None:
    """A key inside any mount would reach the database. Inside its own workspace, it could not even be read."""
    for place in (discovery.absolute(file.parent) / file.name, discovery.absolute(file)):
        mounted = mount_table.containing(place)
        if around := top if top and place.is_relative_to(top) else mounted and mounted.path:
            raise UsageError(
                f"The key file {file} is inside {around}, whose files go to the database.",
                "keep the key outside every mount",
            )
