"""Finds the lock files that git would have left in a tree, had it been stopped at that moment."""

from pgfs.model.git import locks
from pgfs.model.versions import View
from pgfs.store.pg.database import Database


async def in_tree(database: Database, workspace: int, view: View) -> dict[bytes, int]:
    """The inode of each, by its path."""
    rows = await database.fetch("select * from pgfs_data.lock_files($1, $2)", workspace, view)
    return {path: inode for path, inode in rows if locks.is_lock(path)}


async def without_owner(
    database: Database, workspace: int, found: dict[bytes, int], present: View | None
) -> list[bytes]:
    """Those that the present tree lacks. Only the owner of any other can still be running in it."""
    held = await in_tree(database, workspace, present) if found and present else {}
    stale = [path for path, inode in found.items() if held.get(path) != inode]
    return stale + [path.removesuffix(b".lock") + b".new" for path in stale if path.endswith(b"/packed-refs.lock")]
