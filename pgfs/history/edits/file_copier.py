"""Copies files from other trees into a draft. A copy shares its chunks with the original, and keeps its hard links."""

import stat

from msgspec.structs import replace

from pgfs.history import thinning
from pgfs.history.edits import log_files
from pgfs.history.edits.draft import Draft
from pgfs.history.trees import thinned_files
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node, Tree, have_same_attributes
from pgfs.model import database_files, paths
from pgfs.model.git import locks
from pgfs.model.left_out import LeftOut
from pgfs.model.operations import Attributes
from pgfs.model.versions import View, tip_of
from pgfs.store.content.file_content import Body, cut, has_lost


class Copier:
    def __init__(self, draft: Draft, subtrees: ChangedSubtrees, skips_thinned: bool = False) -> None:
        self._skips_thinned = skips_thinned
        self._draft = draft
        self._subtrees = subtrees
        self._copies: dict[tuple[int, int], int] = {}
        """Maps an original's inode and tree to its inode in the draft."""

    async def put(self, path: bytes, node: Node, attributes: Attributes, origin: int | None) -> int:
        """Creates an inode with the node's content. A file keeps its time until history/builds chooses a new one."""
        if node.body is None:
            await self._subtrees.contents.load([node])
        body: Body = node.body or {}
        if node.data is not None:
            cut(await self._draft.cipher(), node.data, 0, body := {}, self._draft.chunks)
        if node.is_directory:
            attributes = self._draft.with_current_mtime(attributes)
        else:
            attributes = replace(attributes, mtime=node.attributes.mtime, mtime_ns=node.attributes.mtime_ns)
        return await self._draft.put(path, attributes, body, origin, is_merged=node.data is not None)

    async def adjust(self, path: bytes, attributes: Attributes) -> None:
        """Changes mode, owner and extended attributes, but no time."""
        there, a = await self._draft.find(path), attributes
        if there and not have_same_attributes(there.attributes, a):
            new = replace(there.attributes, mode=a.mode, uid=a.uid, gid=a.gid, xattrs=a.xattrs)
            await self._draft.set_attributes(path, new)

    async def mirror(self, top: bytes, present: Node | None, wanted: Node | None) -> None:
        """Makes the path and everything below it equal to `wanted`. `present` is the node that the draft has there."""
        old, new = await self._subtrees.load([present, wanted])
        if wanted and await thinning.is_partial(self._draft.database, self._draft.branch.workspace_id, wanted.view):
            old, new = await self._without_thinned(top, wanted.view, old, new)
        new = {p: node for p, node in new.items() if not p or p in old or not locks.is_lock(top + p)}  # it has no owner
        await log_files.spare(self._draft, self._subtrees.contents, top, old, new)
        await self.replace(top, old, new)

    async def replace(self, top: bytes, old: Tree, new: Tree) -> None:
        """Turns the nodes that the draft has below `top` into the new ones. None of those may be thinned."""
        same = await self._subtrees.contents.same((old[path], new[path]) for path in new if path in old)
        await self._subtrees.contents.load(node for path, node in new.items() if (old.get(path), node) not in same)
        kept: dict[int, int] = {}
        waiting = []
        for path, node in new.items():
            there = old.get(path)
            if there and (there, node) in same and self._can_keep(there, node, kept):
                await self.adjust(top + path, node.attributes)
            else:
                waiting.append(path)
        for path in waiting:
            await self._copy(top + path, new[path])
            await self.put_side_files(top + path, old.get(path), new[path])
        for path in old:
            if path not in new:
                await self._draft.remove(top + path)
                await self.put_side_files(top + path, old[path], None)

    async def put_side_files(self, path: bytes, former: Node | None, node: Node | None) -> None:
        """If either is a database, replaces the side files at the path by `node`'s. Stale ones would corrupt it."""
        if all(each is None or each.side_files is None for each in (former, node)):
            return
        for suffix in database_files.SUFFIXES:
            side = node.side_files.get(suffix) if node and node.side_files else None
            if side and suffix == database_files.SHM:
                await self._subtrees.contents.load([side])
                side = None if has_lost(side.body) else side
            if side:
                await self.put(path + suffix, side, side.attributes, side.inode)
            elif (stale := await self._draft.find(path + suffix)) and stat.S_ISREG(stale.attributes.mode):
                await self._draft.remove(path + suffix)

    async def _without_thinned(self, top: bytes, view: View, old: Tree, new: Tree) -> tuple[Tree, Tree]:
        thinned = await self._subtrees.contents.thinned(new.values())
        lost = {path for path, node in new.items() if node in thinned}
        if not lost:
            return old, new
        files = {top + path for path in lost}
        left = await thinned_files.around(self._subtrees, [self._draft.view, view], files)
        if self._skips_thinned and paths.is_within(top, left.directories):  # the user asked for what remains
            left = LeftOut(files)
        self._draft.left_out.add(left)
        kept = {path: node for path, node in old.items() if top + path not in left and not paths.is_within(path, lost)}
        return kept, {path: node for path, node in new.items() if top + path not in left}

    def _can_keep(self, there: Node, wanted: Node, kept: dict[int, int]) -> bool:
        """Whether the existing inode can stay. It cannot if that would join or split hard links, or change another
        path.
        """
        if wanted.is_directory or there.attributes.nlink == wanted.attributes.nlink == 1:
            return True
        is_safe = there.inode == wanted.inode or there.attributes.nlink == 1
        if not (is_safe or have_same_attributes(there.attributes, wanted.attributes)):
            return False
        if (
            kept.get(there.inode, wanted.inode) != wanted.inode
            or self._copies.get(_key(wanted), there.inode) != there.inode
        ):
            return False
        kept[there.inode], self._copies[_key(wanted)] = wanted.inode, there.inode
        return True

    async def _copy(self, path: bytes, node: Node) -> None:
        if node.is_directory or node.attributes.nlink == 1:
            await self.put(path, node, node.attributes, node.inode)
        elif inode := self._copies.get(_key(node)) or await self._survivor(node):
            await self._draft.link(path, inode)
        else:
            self._copies[_key(node)] = await self.put(path, node, node.attributes, node.inode)

    async def _survivor(self, node: Node) -> int | None:
        """The node's own inode, if the draft still has it unchanged under another name."""
        now = await self._draft.attributes(node.inode)
        if now is None or not now.nlink or not have_same_attributes(now, node.attributes):
            return None
        same = await self._subtrees.contents.same([(Node(node.inode, now, self._draft.view, node.is_shared), node)])
        return node.inode if same else None


def _key(node: Node) -> tuple[int, int]:
    return node.inode, tip_of(node.view)
