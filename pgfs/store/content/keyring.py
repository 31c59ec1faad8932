"""Finds the cipher of a workspace, including its key if the workspace is encrypted.

The key is the first of these that exists: the one passed to use(), the one that the environment gives, and the key file
that this machine remembers for the workspace.
"""

from pgfs.errors import DamageError, LockedError, PgfsError
from pgfs.store.content import keys
from pgfs.store.content.ciphers import CLEAR, Cipher, LockedCipher
from pgfs.store.content.keys import Key
from pgfs.store.pg.database import Database

_HOW = f"set {keys.KEY_FILE} to its key file, or mount it with --key-file"


def use(database: Database, key: Key) -> None:
    """Makes this connection use `key`, and neither the environment's key nor a remembered one."""
    database.key = key
    database.ciphers.clear()


async def cipher(database: Database, workspace: int) -> Cipher:
    """Returns the workspace's cipher. Without the right key, that is a LockedCipher, which fails only when used."""
    if known := database.ciphers.get(workspace):
        return known
    row = await database.row("select name, uuid::text, key_check from pgfs_data.workspace where id = $1", workspace)
    if row is None:
        raise PgfsError("The workspace no longer exists.", "pgfs workspaces")
    name, uuid, check = row
    # Without this check, anyone who can clear key_check in the database would receive new content unencrypted.
    if check is None and keys.is_known(uuid):
        raise DamageError(
            f"Workspace {name} was encrypted when it was last mounted here, and the database now says that it is not.",
            f"restore the database from a backup; to go on unencrypted, {keys.forgetting_command(uuid)}",
        )
    found = CLEAR if check is None else _unlock(database.key, name, uuid, check)
    if not isinstance(found, LockedCipher):  # a missing key may be supplied later
        database.ciphers[workspace] = found
    return found


async def unlocked(database: Database, workspace: int) -> Cipher:
    """Like cipher(), but raises LockedError at once without the right key."""
    found = await cipher(database, workspace)
    found.require_key()
    return found


async def if_unlocked(database: Database, workspace: int) -> Cipher | None:
    """Returns None if there is no key, for work that can do without content. A wrong key still raises LockedError."""
    found = await cipher(database, workspace)
    if isinstance(found, LockedCipher):
        return found.require_key() if found.has_bad_key else None
    return found


def _unlock(given: Key | None, name: str, uuid: str, check: bytes) -> Cipher:
    try:
        key = given or keys.from_environment()
    except PgfsError as error:
        return LockedCipher(LockedError(error.cause, error.hint), has_bad_key=True)
    try:
        if key is None and (file := keys.remembered(uuid)):
            key = keys.read(file)
    except LockedError as error:
        return LockedCipher(error, has_bad_key=False)
    if key is None:
        return LockedCipher(
            LockedError(f"Workspace {name} is encrypted, and no key was given.", _HOW), has_bad_key=False
        )
    try:
        keys.require_library()
    except PgfsError as error:
        return LockedCipher(LockedError(error.cause, error.hint), has_bad_key=True)
    from pgfs.store.content import encryption

    if not encryption.fits(key, check):
        return LockedCipher(
            LockedError(f"The key in {key.source} is the wrong key for workspace {name}.", _HOW), has_bad_key=True
        )
    return encryption.KeyedCipher(key, check)
