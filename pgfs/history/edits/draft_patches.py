"""Shows a draft before it is committed: as patches, and as a digest that tells whether a preview still holds."""

import hashlib
import stat

from pgfs.history.edits.draft import Draft
from pgfs.history.trees.compared_files import ComparedFile, ComparedFiles
from pgfs.model import paths
from pgfs.model.changes import Difference
from pgfs.model.git.patches import Patch, Side
from pgfs.model.operations import Attributes
from pgfs.model.previews import Reviewed
from pgfs.store.content.file_content import FileContent


async def patch(draft: Draft, difference: Difference) -> Patch:
    path, former = paths.in_tree(difference.path), paths.in_tree(difference.old_path or difference.path)
    old = new = None
    if difference.change != "added":
        for inode, attributes in (await draft.trees.find_all(draft.view, [former])).values():
            old = await _side(draft, ComparedFile(draft.view, former, inode, attributes))
    if difference.change != "deleted" and (found := await draft.find(path)):
        new = await _side(draft, ComparedFile(draft.view, path, *found))
    return Patch(difference, old, new, bool(old and new and old.content is not None and old.content == new.content))


async def new_content(draft: Draft, difference: Difference) -> bytes:
    """Empty if the file is too large to compare, or gone."""
    found = await draft.find(path := paths.in_tree(difference.path))
    return (found and (await _side(draft, ComparedFile(draft.view, path, *found))).content) or b""


async def digest(draft: Draft, seen: Reviewed) -> str:
    """A hash of the paths that the draft changes and of their new content. It skips paths that `seen` lets change."""
    changes = [c for c in draft.changes() if not (seen.may_change(c.path) or seen.may_change(c.old_path or c.path))]
    total = hashlib.sha256(repr((draft.kind, draft.detail.reverses, draft.detail.step)).encode())
    formers = [paths.in_tree(each.old_path or each.path) for each in changes]
    olds = await draft.trees.find_all(draft.view, formers)
    for change, former in zip(changes, formers, strict=True):
        facts: list[object] = [change]
        if former in olds:
            facts.append(_shape(olds[former][1]))
        if new := await draft.find(paths.in_tree(change.path)):
            blocks = sorted(draft.bodies.get(new.inode, {}).items())
            parts = [(n, [(part.start, part.length, part.skip, part.chunk) for part in block]) for n, block in blocks]
            facts += [_shape(new.attributes), parts]
        total.update(repr(facts).encode())
    return total.hexdigest()[:32]


def _shape(a: Attributes) -> object:
    return a.mode, a.uid, a.gid, stat.S_ISDIR(a.mode) or a.size, a.target, a.xattrs


async def _side(draft: Draft, file: ComparedFile) -> Side:
    sides = ComparedFiles(draft.database, draft.branch.workspace_id)
    if not stat.S_ISREG(file.attributes.mode):
        content: bytes | None = file.attributes.target or b""
    elif file.is_large:
        content = None
    elif file.inode in draft.bodies:
        bodies = FileContent(draft.database, draft.branch.workspace_id)
        (content,) = await bodies.read([(draft.bodies[file.inode], file.size)], draft.chunks)
    else:
        content = None if await sides.thinned([file]) else (await sides.contents([file]))[0]
    return Side(file.attributes.mode, file.size, content)
