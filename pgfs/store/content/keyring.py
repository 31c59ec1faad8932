"""Finds a workspace's cipher, and for that its key."""

from pgfs.errors import DamageError, LockedError, PgfsError
from pgfs.store.content import keys
from pgfs.store.content.ciphers import CLEAR, Cipher, LockedCipher
from pgfs.store.content.keys import Key
from pgfs.store.pg.database import Database

_HOW = f"set {keys.KEY_FILE} to its key file, or mount it with --key-file"


def use(database: Database, key: Key) -> None:
    """In place of the environment's, and of those that this machine remembers."""
    database.key = key
    database.ciphers.clear()


async def cipher(database: Database, workspace: int) -> Cipher:
    """Without the right key, one that raises LockedError when it is used."""
    if known := database.ciphers.get(workspace):
        return known
    row = await database.row("select name, uuid::text, key_check from pgfs_data.workspace where id = $1", workspace)
    if row is None:
        raise PgfsError("The workspace no longer exists.", "pgfs workspaces")
    name, uuid, check = row
    # Or else whoever can write that row could have new content sent in the clear.
    if check is None and keys.is_known(uuid):
        raise DamageError(
            f"Workspace {name} was encrypted when it was last mounted here, and the database now says that it is not.",
            f"restore the database from a backup; to go on unencrypted, {keys.forgetting_command(uuid)}",
        )
    found = CLEAR if check is None else _unlock(database.key, name, uuid, check)
    if not isinstance(found, LockedCipher):  # the key may turn up
        database.ciphers[workspace] = found
    return found


async def unlocked(database: Database, workspace: int) -> Cipher:
    """Raises LockedError at once."""
    found = await cipher(database, workspace)
    found.require_key()
    return found


async def if_unlocked(database: Database, workspace: int) -> Cipher | None:
    """For work that can do with less: None without a key. A wrong one is still an error."""
    found = await cipher(database, workspace)
    if isinstance(found, LockedCipher):
        return found.require_key() if found.is_mistake else None
    return found


def _unlock(given: Key | None, name: str, uuid: str, check: bytes) -> Cipher:
    try:
        key = given or keys.from_environment()
    except PgfsError as error:
        return LockedCipher(LockedError(error.cause, error.hint), is_mistake=True)
    try:
        if key is None and (file := keys.remembered(uuid)):
            key = keys.read(file)
    except LockedError as error:
        return LockedCipher(error, is_mistake=False)
    if key is None:
        return LockedCipher(
            LockedError(f"Workspace {name} is encrypted, and no key was given.", _HOW), is_mistake=False
        )
    try:
        keys.require_library()
    except PgfsError as error:
        return LockedCipher(LockedError(error.cause, error.hint), is_mistake=True)
    from pgfs.store.content import encryption

    if not encryption.fits(key, check):
        return LockedCipher(
            LockedError(f"The key in {key.source} is not that of workspace {name}.", _HOW), is_mistake=True
        )
    return encryption.KeyedCipher(key, check)
