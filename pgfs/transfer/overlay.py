"""Drafts the edit that copies a source's items into a tree. Files that are already equal are left as they are.

An import replaces an embedded database, such as SQLite's, together with its write-ahead log and its journal. If one of
those were left over from another copy, it would corrupt the database.
"""

import os
import stat

from pgfs import processes
from pgfs.errors import PgfsError
from pgfs.history.builds.new_times import mtime_of, with_mtime
from pgfs.history.edits import affected_files
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model import acls, database_files, paths
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.progress import Show
from pgfs.store.content.file_content import Body, FileContent
from pgfs.store.trees import assemble
from pgfs.transfer.source_items import Items, SourceItem, depth_first, fixed_attributes, settable_attributes


async def _keep_databases_whole(
    draft: Draft, top: bytes, items: Items, reusable: dict[bytes, DraftEntry]
) -> list[bytes]:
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


_FILES_PER_LOAD = 2000


async def lay_over(draft: Draft, top: bytes, items: Items, show: Show) -> None:
    """Adds to `draft` the operations that put the items into the directory `top`, which is created if need be."""
    for above in reversed(list(paths.upwards(top))):
        if not (there := await draft.find(above)):
            await draft.put(above, await _implied_directory(draft, above))
        elif not stat.S_ISDIR(there.attributes.mode):
            raise PgfsError(f"{paths.spelled(above)} is not a directory in the tree.", "import into another path")
    ordered = sorted(items, key=depth_first)
    reusable = await _reusable(draft, top, items, ordered)
    for path in await _keep_databases_whole(draft, top, items, reusable) if draft.kind == "import" else ():
        ordered.remove(path)
    inodes: dict[object, int] = {}
    reused: set[int] = set()
    directories = {b""}
    had_entries = set() if await draft.is_empty(top) else {b""}
    for count, path in enumerate(ordered):
        item = items[path]
        is_directory = stat.S_ISDIR(item.attributes.mode)
        if (deepest := path if is_directory else paths.split(path)[0]) not in directories:
            for above in reversed([above for above in paths.upwards(deepest) if above not in directories]):
                if not (there := await draft.find(top + above)) or not stat.S_ISDIR(there.attributes.mode):
                    new = items[above].attributes if above in items else await _implied_directory(draft, top + above)
                    await draft.put(top + above, new)
                elif not await draft.is_empty(top + above):
                    had_entries.add(above)
                directories.add(above)
        if is_directory:
            continue
        if item.identity in inodes:
            await draft.link(top + path, inodes[item.identity])
        elif (old := reusable.get(path)) and old.inode not in reused:
            reused.add(inodes.setdefault(item.identity, old.inode))
            draft.found_equal.append((old.attributes, item.attributes))
            await _adjust(draft, top + path, item, keeps_time=True)
        else:
            inodes[item.identity] = await draft.put(top + path, item.attributes, item.body)
        if not count % _FILES_PER_LOAD:
            show(f"Comparing: {count:,} of {len(ordered):,} entries")
    # Directories get their attributes last, because adding a name changes a directory's mtime.
    for path in ordered:
        if path in directories:
            await _adjust(draft, top + path, items[path], keeps_time=path in had_entries)


async def remove_others(draft: Draft, items: Items) -> None:
    """Removes everything in the tree that the source lacks."""
    async for found in draft.trees.walk(draft.view, ROOT):
        for path, _, _ in found:
            if path not in items:
                await draft.remove(path)


async def _implied_directory(draft: Draft, path: bytes) -> Attributes:
    """The attributes of a parent directory that the source does not list, as mkdir would create it."""
    parent = await draft.find(paths.split(path)[0])
    assert parent, path
    new = Attributes.new(stat.S_IFDIR | 0o777, os.geteuid(), os.getegid())
    return acls.inheriting(new, parent.attributes, processes.umask())


async def _adjust(draft: Draft, path: bytes, item: SourceItem, keeps_time: bool) -> None:
    """Gives the file at `path` the item's attributes, if they differ."""
    if there := await draft.find(path):
        wanted = _wanted(draft, there, item.attributes) if keeps_time else item.attributes
        if settable_attributes(there.attributes) != settable_attributes(wanted):
            await draft.set_attributes(path, wanted)


def _wanted(draft: Draft, there: DraftEntry, attributes: Attributes) -> Attributes:
    """The attributes for a file that stays. It keeps its mtime, since a build tool may have recorded that.

    The exception is `init`, which copies every time exactly.
    """
    return attributes if draft.kind == "init" else with_mtime(attributes, mtime_of(there.attributes))


async def _reusable(draft: Draft, top: bytes, items: Items, ordered: list[bytes]) -> dict[bytes, DraftEntry]:
    """Finds the files in the tree that already have the type and content of the source's item at their path."""
    nodes: dict[bytes, DraftEntry] = {}
    absent = b"\0"
    for path in ordered:
        if path.startswith(absent):
            continue
        new, node = items[path].attributes, await draft.find(top + path)
        if node is None:
            absent = path + b"/"
        elif (
            not stat.S_ISDIR(new.mode)
            and fixed_attributes(node.attributes) == fixed_attributes(new)
            # Changing the attributes of a hard-linked file would also change them under its other names.
            and (
                node.attributes.nlink == 1
                or settable_attributes(node.attributes) == settable_attributes(_wanted(draft, node, new))
            )
        ):
            nodes[path] = node
    bodies = FileContent(draft.database, draft.branch.workspace_id)
    files = [path for path, node in nodes.items() if stat.S_ISREG(node.attributes.mode)]
    for first in range(0, len(files), _FILES_PER_LOAD):
        some = files[first : first + _FILES_PER_LOAD]
        for path, old in zip(some, await bodies.load(draft.view, [nodes[path] for path in some]), strict=True):
            if not await _same_bytes(draft, old, items[path].body or {}):
                del nodes[path]
    return nodes


async def _same_bytes(draft: Draft, old: Body, new: Body) -> bool:
    """Whether two files of equal size have equal content.

    The chunks of `new` cannot be read, since a dry run does not store them. But each of its slices is a whole chunk, so
    this hashes the same range of `old` and compares the hashes.
    """
    cipher = await draft.cipher()
    for number in sorted(old.keys() | new.keys()):
        old_parts, new_parts = old.get(number, []), new.get(number, [])
        if old_parts == new_parts:
            continue
        data = assemble(old_parts, await draft.trees.chunks({part.chunk for part in old_parts}))
        for part in new_parts:
            if cipher.hash(data.read(part.start, part.start + part.length)) != part.chunk:
                return False
            data.write(part.start, bytes(part.length))
        if data.data != bytes(len(data.data)):
            return False
    return True
