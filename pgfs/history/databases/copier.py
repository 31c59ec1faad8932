"""Drafts the replacement of a whole development database by the one in another tree."""

from pgfs.errors import ThinnedError
from pgfs.history import thinning
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_copier import Copier
from pgfs.history.trees import thinned_files
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.model import databases, paths
from pgfs.model.versions import spell
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees


async def put_database(draft: Draft, name: str, version: int) -> None:
    """Makes the database exactly as it is in that version, of any branch. Removes it if that tree has none.

    Only the files that differ are replaced, and they share their chunks with the originals.
    """
    await require_whole(draft.database, draft.branch.workspace_id, name, version)
    top, view = paths.in_tree(databases.directory_of(name)), await draft.trees.view(version)
    subtrees = ChangedSubtrees(draft.database, draft.branch.workspace_id, on_listed=draft.remember)
    await subtrees.narrow([draft.view, view])
    way = list(paths.upwards(top))[-2::-1]
    then, now = await subtrees.find(view, way), await subtrees.find(draft.view, [top])
    old, new = await subtrees.load([now.get(top), then.get(top)])
    draft.database_sources[name] = version
    copier = Copier(draft, subtrees)
    for above in way[:-1] if new else ():
        if not await draft.find(above):
            await copier.put(above, then[above], then[above].attributes, then[above].inode)
    await copier.replace(top, old, new)


async def require_whole(database: Database, workspace: int, name: str, version: int) -> None:
    top = databases.directory_of(name)
    if await thinning.last_in(database, workspace, ((version, version),)) or await thinned_files.of_tree(
        database, workspace, await Trees(database, workspace).view(version), paths.in_tree(top)
    ):
        raise ThinnedError(
            f"gc has thinned database {name} as it was at {spell(version)}.", "pgfs savepoints lists what is kept whole"
        )
