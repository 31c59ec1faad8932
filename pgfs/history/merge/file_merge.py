"""Decides the merged content and attributes of each item."""

import asyncio
import stat
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from pgfs.history.edits import log_files
from pgfs.history.merge.drivers import Drivers
from pgfs.history.merge.items import ItemState, MergeItem
from pgfs.history.merge.json_merge import merge_json
from pgfs.history.merge.text_merge import TextMerger
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node, have_same_attributes
from pgfs.model import acls
from pgfs.model.changes import Conflict
from pgfs.model.edits import Side
from pgfs.model.git.similarity import is_binary
from pgfs.model.operations import Attributes
from pgfs.model.paths import spelled

T = TypeVar("T", bound=Hashable)

LARGEST_MERGED = 32 << 20

_SIDES: tuple[Side, Side] = ("ours", "theirs")


class FileMerger:
    """Sets `content`, `attributes` and `changed_by` on items, and collects their conflicts.

    With `is_virtual_base`, a conflict in content yields a placeholder that equals neither side, instead of an error.
    """

    def __init__(
        self,
        subtrees: ChangedSubtrees,
        texts: TextMerger,
        drivers: Drivers,
        preferred: Side | None,
        is_virtual_base: bool = False,
        choices: Mapping[str, Side] | None = None,
    ) -> None:
        self._subtrees = subtrees
        self._texts = texts
        self._drivers = drivers
        self._preferred = preferred
        self._choices = choices or {}
        self._is_virtual_base = is_virtual_base
        self._same: set[tuple[Node, Node]] = set()
        self.conflicts: list[Conflict] = []
        self.logs_left: list[bytes] = []
        """The log files that stay as in ours, although theirs changed them."""

    async def decide(self, items: Sequence[MergeItem]) -> None:
        pairs = [
            (one.node, other.node)
            for item in items
            for one, other in ((item.base, item.ours), (item.base, item.theirs), (item.ours, item.theirs))
            if one and other and not item.stays_ours
        ]
        self._same = await self._subtrees.contents.same(pairs)
        await self._subtrees.contents.load(
            state.node
            for item in items
            if item.ours and item.theirs and not item.stays_ours
            if self._has_changed(item, item.ours) and self._has_changed(item, item.theirs)
            for state in (item.base, item.ours, item.theirs)
            if state
        )  # in a few queries, and not in one for each file that has to be merged
        for item in items:
            item.content, item.attributes = item.any_state.node, item.any_state.node.attributes
            if not (item.stays_ours or item.any_state.node.is_pruned):
                item.changed_by = tuple(side for side in _SIDES if self._has_changed(item, item.state(side)))
                if item.is_bytecode and not self._preferred and (not item.ours or "ours" in item.changed_by):
                    _decide_bytecode(item)
                elif item.log and item.ours and item.base and not item.theirs:
                    item.stays_ours = True
                    self.logs_left.append(item.ours.path)
                elif item.ours and item.theirs and "theirs" in item.changed_by:
                    item.content = await self._content(item, item.ours, item.theirs)
                    item.attributes = self._attributes(item, item.content, item.ours.node, item.theirs.node)
                if item.log and item.is_moved("ours") and item.is_moved("theirs"):
                    item.stays_ours = True
                if item.theirs and (item.content is item.theirs.node or self._is_same(item.ours, item.theirs)):
                    item.is_as_theirs = have_same_attributes(item.attributes, item.theirs.node.attributes)

    async def mark_logs(self, items: Iterable[MergeItem], is_open: Callable[[MergeItem], bool], by_name: bool) -> None:
        """Sets `log` on the items that are open for appending and, with `by_name`, on those that are
        named like a log.
        """
        for item in items:
            if item.ours and item.ours.node.is_file and not item.stays_ours:
                base = item.base and item.base.node
                if is_open(item):
                    item.log = "open"
                elif by_name and await log_files.has_grown(
                    self._subtrees.contents, item.ours.path, base, item.ours.node
                ):
                    item.log = "closed"

    def _is_same(self, one: ItemState | None, other: ItemState | None) -> bool:
        return one is not None and other is not None and (one.node, other.node) in self._same

    def _has_changed(self, item: MergeItem, state: ItemState | None) -> bool:
        if state is None or item.base is None:
            return state is not None
        if not self._is_same(item.base, state):
            return True
        return not have_same_attributes(item.base.node.attributes, state.node.attributes)

    async def _content(self, item: MergeItem, ours: ItemState, theirs: ItemState) -> Node:
        if self._is_same(ours, theirs) or self._is_same(item.base, theirs):
            return ours.node
        if item.log:
            base, contents = item.base and item.base.node, self._subtrees.contents
            node = await log_files.merged(contents, base, ours.node, theirs.node, item.log == "open")
            self.logs_left += [ours.path] * (node is ours.node)
            return node
        if self._is_same(item.base, ours):
            return theirs.node
        outcome = await self._merged(item, ours, theirs)
        if isinstance(outcome, str):
            if self._is_virtual_base:
                return _with_data(ours.node, b"\0conflict of %d and %d" % (ours.node.inode, theirs.node.inode))
            self._conflict(item, "content", f"{'changed' if item.base else 'added'} on both sides, {outcome}")
            return theirs.node if self._winner(item) == "theirs" else ours.node
        return outcome

    async def _merged(self, item: MergeItem, ours: ItemState, theirs: ItemState) -> Node | str:
        """Merges a file that both sides changed. Returns the result, or the reason for the conflict."""
        driver = self._drivers.of(ours.path)
        if driver in _SIDES:
            return ours.node if driver == "ours" else theirs.node
        nodes = [ours.node, theirs.node, *([item.base.node] if item.base and item.base.node.is_file else [])]
        if not (ours.node.is_file and theirs.node.is_file):
            return "and on at least one it is not a regular file"
        if thinned := await self._subtrees.contents.thinned(nodes):
            # If theirs is thinned, the applier leaves the file out.
            return theirs.node if theirs.node in thinned else "and gc has thinned the content that it had before"
        if any(node.has_opaque_log for node in nodes):
            return "and is a database with a log"
        if driver == "binary":
            return "and its driver is binary"
        if any(node.attributes.size > LARGEST_MERGED for node in nodes):
            return f"and larger than the {LARGEST_MERGED >> 20} MiB that can be merged"
        mine, other, base, *_ = *await self._subtrees.contents.read(nodes), b""
        if not isinstance(driver, str):
            # In a thread, since a slow driver would block the event loop that all queries share.
            merged = await asyncio.to_thread(driver, spelled(ours.path), base, mine, other)
            fault = "and its driver reports a conflict"
        elif driver == "json":
            merged, fault = merge_json(base, mine, other, self._winner(item)), "at the same key, or is not valid JSON"
        elif any(map(is_binary, (base, mine, other))):
            merged, fault = None, "and is binary"
        else:
            merged = self._texts.merge(base, mine, other, "union" if driver == "union" else self._winner(item))
            fault = self._texts.conflict_reason if item.base else "with different content"
            if merged is None and item.base:
                contents, start = self._subtrees.contents, item.base.node
                if all([await log_files.has_grown(contents, side.path, start, side.node) for side in (ours, theirs)]):
                    return await log_files.merged(contents, start, ours.node, theirs.node, is_open=False)
        if merged is None:
            return fault
        return ours.node if merged == mine else theirs.node if merged == other else _with_data(theirs.node, merged)

    def _attributes(self, item: MergeItem, content: Node, ours: Node, theirs: Node) -> Attributes:
        o, t = ours.attributes, theirs.attributes
        if stat.S_IFMT(o.mode) != stat.S_IFMT(t.mode):
            return content.attributes
        # If both sides added it, this made-up base lets our owner, and a directory's mode, win without a conflict.
        b = item.base.node.attributes if item.base else replace(t, xattrs=None, mode=t.mode if ours.is_directory else 0)
        old, mine, other = (a.xattrs_by_name() for a in (b, o, t))
        # One side's mode with the other's ACL could give rights that neither gave.
        rights = [(a.mode, a.xattrs_by_name().get(acls.ACCESS)) for a in (b, o, t)]
        modes = f"mode ({o.mode & 0o7777:o} and {t.mode & 0o7777:o})"
        mode, access = self._value(item, "mode or ACL" if acls.ACCESS in mine | other else modes, *rights)
        uid, gid = self._value(item, "owner", (b.uid, b.gid), (o.uid, o.gid), (t.uid, t.gid))
        xattrs: list[bytes] = []
        for name in mine | other:
            what, values = f"attribute {spelled(name)}", (old.get(name), mine.get(name), other.get(name))
            value = access if name == acls.ACCESS else self._value(item, what, *values)
            xattrs += () if value is None else (name, value)
        return replace(content.attributes, mode=mode, uid=uid, gid=gid, xattrs=xattrs or None)

    def _value(self, item: MergeItem, name: str, base: T, ours: T, theirs: T) -> T:
        """Merges one attribute, and records a conflict if both sides changed it differently."""
        if theirs in (base, ours):
            return ours
        if ours == base:
            return theirs
        self._conflict(item, "attributes", f"each side gave it another {name}")
        return theirs if self._winner(item) == "theirs" else ours

    def _winner(self, item: MergeItem) -> Side | None:
        return self._choices.get(spelled(item.any_state.path), self._preferred)

    def _conflict(self, item: MergeItem, kind: str, reason: str) -> None:
        if self._winner(item) is None and not item.log:
            self.conflicts.append(item.conflict(kind, reason))


def _decide_bytecode(item: MergeItem) -> None:
    """For a .pyc file that ours has recompiled or lacks. It is deleted if theirs deleted it, and never conflicts."""
    if item.base and not item.theirs:
        item.changed_by = ()
    elif item.base or item.ours:
        item.stays_ours = True


def _with_data(node: Node, data: bytes) -> Node:
    attributes = replace(node.attributes, size=len(data))
    if not node.is_file:
        attributes = replace(attributes, mode=stat.S_IFREG, target=None, rdev=0)
    return Node(node.inode, attributes, node.view, data=data, side_files=None if node.side_files is None else {})
