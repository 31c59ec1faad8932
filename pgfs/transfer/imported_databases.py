"""Makes an import replace an embedded database, such as SQLite's, together with its side files.

The side files are a write-ahead log or a journal. One that was left over from another copy would corrupt the database.
"""

import stat

from pgfs.errors import PgfsError
from pgfs.history.edits import affected_files
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model import database_files, paths
from pgfs.transfer.source_items import Items


async def keep_whole(draft: Draft, top: bytes, items: Items, reusable: dict[bytes, DraftEntry]) -> list[bytes]:
    """Makes sure that each database either keeps all of its files or has all of them replaced.

    `reusable` has the files that the import would leave as they are. If any file of a database differs, this takes all
    of the database's files out of `reusable`, and removes the side files that the source lacks.

    It returns the paths of the items that the import must skip, because their database stays as it is.
    """
    contents, skipped = ChangedSubtrees(draft.database, draft.branch.workspace_id).contents, []
    for main, existing in (await _affected_databases(draft, top, items)).items():
        if not await contents.of_databases(list(existing.values())):
            continue
        files, index = database_files.files_of(main), main + database_files.SHM
        with_data = [
            path
            for path in files
            if path != index and any(each and each.attributes.size for each in (items.get(path), existing.get(path)))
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
            if path in existing and path not in items:
                await draft.remove(top + path)
    return skipped + [path for path in items if await _is_lock_of_unchanged_lmdb(draft, contents, top, path, reusable)]


async def _is_lock_of_unchanged_lmdb(
    draft: Draft, contents: Contents, top: bytes, path: bytes, reusable: dict[bytes, DraftEntry]
) -> bool:
    """Whether `path` is the lock file of an LMDB database whose data is unchanged. Such a lock file stays too."""
    if database_files.guarded_by(path) not in reusable or path in reusable:
        return False
    return await affected_files.has_lmdb_lock(draft, contents, top + path)


async def _affected_databases(draft: Draft, top: bytes, items: Items) -> dict[bytes, dict[bytes, Node]]:
    """Finds the databases that the import touches and that have a side file, in the tree or in the source.

    It returns the files that the tree has of each, by the path of the main file.
    """
    found, absent = {}, set[bytes]()
    mains = {database_files.main_of(path) or path for path, item in items.items() if stat.S_ISREG(item.attributes.mode)}
    for main in mains:
        if (directory := paths.split(main)[0]) in absent or not await draft.find(top + directory):
            absent.add(directory)
            continue
        files = database_files.files_of(main)
        existing = {
            path: Node(*node, draft.view)
            for path in files
            if (node := await draft.find(top + path)) and stat.S_ISREG(node.attributes.mode)
        }
        if existing and any(path in existing or path in items for path in files[1:]):
            found[main] = existing
    return found
