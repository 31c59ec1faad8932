"""What an edit would do to the content of files, read from its draft."""

import stat

from pgfs.history.draft import Draft
from pgfs.history.sides import File, Sides
from pgfs.model import paths
from pgfs.model.patches import Patch, Side
from pgfs.model.reports import Difference
from pgfs.store.bodies import Bodies


async def patch(draft: Draft, difference: Difference) -> Patch:
    path, former = paths.in_tree(difference.path), paths.in_tree(difference.old_path or difference.path)
    old = new = None
    if difference.change != "added":
        for inode, attributes in (await draft.trees.find_all(draft.view, [former])).values():
            old = await _side(draft, File(draft.view, former, inode, attributes))
    if difference.change != "deleted" and (found := await draft.find(path)):
        new = await _side(draft, File(draft.view, path, *found))
    return Patch(difference, old, new, bool(old and new and old.content is not None and old.content == new.content))


async def _side(draft: Draft, file: File) -> Side:
    sides = Sides(draft.database, draft.branch.workspace_id)
    if not stat.S_ISREG(file.attributes.mode):
        content: bytes | None = file.attributes.target or b""
    elif file.is_large:
        content = None
    elif file.inode in draft.bodies:
        bodies = Bodies(draft.database, draft.branch.workspace_id)
        (content,) = await bodies.read([(draft.bodies[file.inode], file.size)], draft.chunks)
    else:
        content = None if await sides.thinned([file]) else (await sides.contents([file]))[0]
    return Side(file.attributes.mode, file.size, content)
