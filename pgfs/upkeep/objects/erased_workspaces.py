"""Deletes the objects of a workspace that was erased. Its bucket's rows stay until that is done."""

import contextlib
from collections.abc import Awaitable, Callable

from pgfs.errors import PgfsError
from pgfs.store.objects import s3
from pgfs.store.pg.database import Database
from pgfs.upkeep.objects import inventory, object_deletion, object_gc
from pgfs.upkeep.objects.inventory import Inventory, Note

_RETRY_DAYS = 30
_ERASED = """
    select workspace from pgfs_data.bucket b
    where erased_at is not null and not exists (select from pgfs_data.workspace w where w.id = b.workspace)
"""


async def with_objects(database: Database, workspace: int, erase: Callable[[], Awaitable[bool]]) -> list[Note] | None:
    """Runs `erase`, and then deletes the workspace's objects. Returns notes, or None if `erase` returned False.

    It lists the objects first, since erasing the workspace also revokes an admin's token.
    """
    known = await inventory.load(database, workspace)
    if not await erase():
        return None
    return await _delete_all(database, known) if known else []


async def finish(database: Database) -> list[Note]:
    """Deletes the objects of workspaces whose erasure was interrupted, or could not reach the store."""
    notes = []
    for (workspace,) in await database.fetch(_ERASED):
        if known := await inventory.load(database, workspace):
            notes += await _delete_all(database, known)
    return notes


async def _delete_all(database: Database, known: Inventory) -> list[Note]:
    store, notes, days = known.site.store, object_gc.left_behind(known), 0
    try:
        listed = await store.sizes(known.site.prefix)
        await object_deletion.require_no_foreign_objects(known, listed)
        await s3.run_concurrently(map(store.delete, [*filter(known.parse, listed), *known.probe_objects(listed)]))
        notes += await object_deletion.erase_versions(known._replace(packs=[]))
    except s3.NoBucketError:
        pass
    except object_deletion.ForeignObjectsError as error:
        notes = [Note(error.cause, "if no other database does, delete that folder")]
    except PgfsError as error:
        days = _RETRY_DAYS
        hint = f"delete that folder, or run pgfs gc in any workspace within {days} days of the erasure"
        notes = [Note(f"An erased workspace still has objects in {known.folder}. {error.cause}", hint)]
    with contextlib.suppress(PgfsError):
        await database.fetch(
            "delete from pgfs_data.bucket where workspace = $1 and erased_at <= now() - make_interval(days => $2)",
            known.workspace, days,
        )  # fmt: skip
    return notes
