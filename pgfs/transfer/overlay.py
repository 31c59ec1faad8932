"""Lays a source's items over a tree, and touches only what differs."""

import os
import stat

from pgfs import config
from pgfs.errors import PgfsError
from pgfs.history.builds.new_times import mtime_of, with_mtime
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.model import acls, paths
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.progress import Show
from pgfs.store.content.file_content import Body, FileContent
from pgfs.store.trees import assemble
from pgfs.transfer import imported_databases
from pgfs.transfer.source_items import Items, SourceItem, depth_first, fixed_attributes, settable_attributes

_FILES_PER_LOAD = 2000


async def lay_over(draft: Draft, top: bytes, items: Items, show: Show) -> None:
    for above in reversed(list(paths.upwards(top))):
        if not (there := await draft.find(above)):
            await draft.put(above, await _implied(draft, above))
        elif not stat.S_ISDIR(there.attributes.mode):
            raise PgfsError(f"{paths.spelled(above)} is not a directory in the tree.", "import into another path")
    ordered = sorted(items, key=depth_first)
    reusable = await _reusable(draft, top, items, ordered)
    for path in await imported_databases.keep_whole(draft, top, items, reusable) if draft.kind == "import" else ():
        ordered.remove(path)
    inodes: dict[object, int] = {}
    taken: set[int] = set()
    directories = {b""}
    inhabited = set() if await draft.is_empty(top) else {b""}
    for count, path in enumerate(ordered):
        item = items[path]
        is_directory = stat.S_ISDIR(item.attributes.mode)
        if (deepest := path if is_directory else paths.split(path)[0]) not in directories:
            for above in reversed([above for above in paths.upwards(deepest) if above not in directories]):
                if not (there := await draft.find(top + above)) or not stat.S_ISDIR(there.attributes.mode):
                    new = items[above].attributes if above in items else await _implied(draft, top + above)
                    await draft.put(top + above, new)
                elif not await draft.is_empty(top + above):
                    inhabited.add(above)
                directories.add(above)
        if is_directory:
            continue
        if item.identity in inodes:
            await draft.link(top + path, inodes[item.identity])
        elif (old := reusable.get(path)) and old.inode not in taken:
            taken.add(inodes.setdefault(item.identity, old.inode))
            draft.found_equal.append((old.attributes, item.attributes))
            await _adjust(draft, top + path, item, keeps_time=True)
        else:
            inodes[item.identity] = await draft.put(top + path, item.attributes, item.body)
        if not count % _FILES_PER_LOAD:
            show(f"Comparing: {count:,} of {len(ordered):,} entries")
    # Last, since each new name has changed its directory's time.
    for path in ordered:
        if path in directories:
            await _adjust(draft, top + path, items[path], keeps_time=path in inhabited)


async def remove_others(draft: Draft, items: Items) -> None:
    """Whatever the whole tree has and the source lacks."""
    async for found in draft.trees.walk(draft.view, ROOT):
        for path, _, _ in found:
            if path not in items:
                await draft.remove(path)


async def _implied(draft: Draft, path: bytes) -> Attributes:
    """Of a directory that the source has no item for."""
    parent = await draft.find(paths.split(path)[0])
    assert parent, path
    new = Attributes.new(stat.S_IFDIR | 0o777, os.geteuid(), os.getegid())
    return acls.inheriting(new, parent.attributes, config.umask())


async def _adjust(draft: Draft, path: bytes, item: SourceItem, keeps_time: bool) -> None:
    if there := await draft.find(path):
        wanted = _wanted(draft, there, item.attributes) if keeps_time else item.attributes
        if settable_attributes(there.attributes) != settable_attributes(wanted):
            await draft.set_attributes(path, wanted)


def _wanted(draft: Draft, there: DraftEntry, attributes: Attributes) -> Attributes:
    """What stays keeps its time, which a build may have seen. Only an init copies every time."""
    return attributes if draft.kind == "init" else with_mtime(attributes, mtime_of(there.attributes))


async def _reusable(draft: Draft, top: bytes, items: Items, ordered: list[bytes]) -> dict[bytes, DraftEntry]:
    """The files that hold what the source has for their paths."""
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
            # New attributes would also show under a file's other names.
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
    """Each slice of `new` is a whole chunk, so its hash stands for its bytes, which a dry run has not stored."""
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
