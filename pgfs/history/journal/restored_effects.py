"""Recognises the effects that were never outside the tree: migrations of a database that is one of its files."""

from collections.abc import Collection

from pgfs.model import paths
from pgfs.model.changes import Effect
from pgfs.model.versions import View
from pgfs.store.pg.database import Database

_MIGRATION = "migrate a database: "
"""How the effect of that default rule begins. The rule sees only the command, and cannot know where the database is."""
_MOST_PATHS = 5000


async def without(
    database: Database,
    workspace: int,
    effects: list[Effect],
    present: View,
    undone: View,
    among: Collection[str] | None = None,
) -> list[Effect]:
    """Leaves out each migration whose step wrote to a database in the `undone` versions, at a path `among` those."""
    kept = []
    for effect in effects:
        if not effect.inverse and effect.description.startswith(_MIGRATION):
            from pgfs.history.generated import valuable

            rows = await database.fetch(
                "select distinct path from unnest(pgfs_data.step_family($1, array[$2::bigint])) member,"
                " lateral (select * from pgfs_data.log_of_step($1, member) offset 0) o"
                " where kind = 'write' and version <@ $3::int8multirange limit $4",
                workspace, effect.step, undone, _MOST_PATHS,
            )  # fmt: skip
            written = [paths.in_tree(path) for (path,) in rows if among is None or path in among]
            if await valuable.databases(database, workspace, present, written):
                continue
        kept.append(effect)
    return kept
