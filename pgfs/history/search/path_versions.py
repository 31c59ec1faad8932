"""Lists the versions of one file, as the SQL function pgfs.history does, but without their content."""

from datetime import UTC, datetime
from typing import NamedTuple

from pgfs.model.branches import Branch
from pgfs.model.operations import Attributes
from pgfs.store.pg.database import Database


class PathVersion(NamedTuple):
    version: int
    at: datetime
    path: str
    """The file's path at that version."""
    actor: str | None
    step: int | None
    inode: int
    attributes: Attributes


async def of(database: Database, branch: Branch, path: str) -> list[PathVersion]:
    """Oldest first. Only regular files and symlinks count, and only if gc has kept their content."""
    rows = await database.fetch(
        """
        select e.version, e.at, e.path, e.actor, e.step, e.inode, a.*
        from pgfs_data.file_versions($1, $2, $3) e, pgfs_data.kept_view($1, e.version) v(view),
             pgfs_data.inode_at($1, e.inode, v.view) a
        where e.inode is not null and v.view is not null and pgfs_data.kind_of(a.mode) in ('file', 'symlink')
          and not pgfs_data.has_lost($1, e.inode, v.view)
        order by e.version, e.path
        """,
        branch.workspace_id, branch.id, path,
    )  # fmt: skip
    return [
        PathVersion(version, at.astimezone(UTC), then, actor, step, inode, Attributes(*rest))
        for version, at, then, actor, step, inode, *rest in rows
    ]
