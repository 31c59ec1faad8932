"""An import replaces a database together with its side files: a log of another copy would corrupt it."""

import stat

from pgfs.errors import PgfsError
from pgfs.history.edits import affected_files
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model import database_files, paths
from pgfs.transfer.source_items import Items


async def keep_whole(draft: Draft, top: bytes, items: Items, reusable: dict[bytes, DraftEntry]) -> list[bytes]:
    """Removes the side files that the source lacks, and has each database reused with all its files or with none.

    Returns the items to pass over.
    """
    contents, skipped = ChangedSubtrees(draft.database, draft.branch.workspace_id).contents, []
    for main, there in (await _in_the_way(draft, top, items)).items():
        if not await contents.of_databases(list(there.values())):
            continue
        files, index = database_files.files_of(main), main + database_files.SHM
        with_data = [
            path
            for path in files
            if path != index and any(each and each.attributes.size for each in (items.get(path), there.get(path)))
        ]
        if all(
            path in reusable or not (path in items or main in items) for path in {*with_data, *{main} & items.keys()}
        ):
            skipped += [path for path in files[1:] if path in items and path not in reusable]
            continue
        if main not in items:
            raise PgfsError(
                f"The source has a log or journal of {paths.spelled(top + main)}, but not that database itself.",
                "import them together, or leave that file out",
            )
        for path in files:
            reusable.pop(path, None)
            if path in there and path not in items:
                await draft.remove(top + path)
    return skipped + [path for path in items if await _is_idle_lock(draft, contents, top, path, reusable)]


async def _is_idle_lock(
    draft: Draft, contents: Contents, top: bytes, path: bytes, reusable: dict[bytes, DraftEntry]
) -> bool:
    """LMDB's lock file stays if its data does."""
    if database_files.guarded_by(path) not in reusable or path in reusable:
        return False
    return await affected_files.has_lmdb_lock(draft, contents, top + path)


async def _in_the_way(draft: Draft, top: bytes, items: Items) -> dict[bytes, dict[bytes, Node]]:
    """By its main file's path, what the tree has of each database that has a side file here or in the source."""
    found, absent = {}, set[bytes]()
    mains = {database_files.main_of(path) or path for path, item in items.items() if stat.S_ISREG(item.attributes.mode)}
    for main in mains:
        if (directory := paths.split(main)[0]) in absent or not await draft.find(top + directory):
            absent.add(directory)
            continue
        files = database_files.files_of(main)
        there = {
            path: Node(*node, draft.view)
            for path in files
            if (node := await draft.find(top + path)) and stat.S_ISREG(node.attributes.mode)
        }
        if there and any(path in there or path in items for path in files[1:]):
            found[main] = there
    return found
