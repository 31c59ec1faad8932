"""The last stage of a merge or a revert: adds the operations that turn our tree into the merged one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_copier import Copier
from pgfs.history.merge.items import ItemPlace, ItemState, MergeItem
from pgfs.history.merge.placement import Layout, paths_in
from pgfs.history.trees import thinned_files
from pgfs.history.trees.changed_subtrees import ChangedSubtrees
from pgfs.history.trees.nodes import Node, have_same_attributes


class Applier:
    """Applies a layout to a draft. A file that only moves is renamed, so it keeps its inode."""

    def __init__(self, draft: Draft, subtrees: ChangedSubtrees, items: Sequence[MergeItem], layout: Layout) -> None:
        self._draft, self._subtrees, self._layout = draft, subtrees, layout
        self._copier = Copier(draft, subtrees)
        self._places = {item: item.ours.place for item in items if item.ours}
        """Where each item is in the draft at this point. `_occupants` is the inverse."""
        self._occupants = {place: item for item, place in self._places.items()}
        self._kept: set[tuple[int, int]] = set()
        """Each of our inodes that stays, paired with the base's inode that it corresponds to."""

    async def apply(self) -> None:
        """Removes what it can, moves and creates directories from the top down, and then writes the content."""
        if thinned := await self._subtrees.contents.thinned(i.content for i in self._layout if _is_new(i)):
            await self._leave_out(thinned)
        await self._draft.prefetch(self._changing_directories())
        databases = [item for item in {*self._places, *self._layout} if self._is_changed_database(item)]
        for item in databases:
            if item.ours and self._layout.get(item) != item.ours.place:
                await self._copier.put_side_files(item.ours.path, item.ours.node, None)
        holding: set[MergeItem | None] = set()
        for item in self._layout:
            while item in self._places and item not in holding:
                holding.add(item)
                item = self._places[item].parent or item
        await self._remove([item for item in self._places if item not in holding])
        for item, place in self._layout.items():
            if self._places.get(item) != place:
                await self._move_into_place(item, place)
        await self._remove([item for item in self._places if item not in self._layout])
        await self._fill([item for item in self._layout if not item.stays_ours])
        for item in databases:
            if item in self._layout:
                await self._copier.put_side_files(self._path(item), _as_database(item), item.content)

    async def _leave_out(self, thinned: set[Node]) -> None:
        """Changes the layout so that files with thinned content, and those that depend on them, stay as in ours."""
        final = paths_in(layout := self._layout)
        lost = {item: final[item] for item in layout if item.content in thinned}
        views = [self._draft.view, next(iter(thinned)).view]
        self._draft.left_out.add(left := await thinned_files.around(self._subtrees, views, set(lost.values())))
        parents: set[MergeItem | None] = set()
        for item, place in reversed(list(layout.items())):
            if final[item] not in left or (item in parents and not item.ours):
                parents.add(place.parent)
            elif item.ours:
                parents.add(place.parent)
                _keep_ours(item, item.ours)
            else:
                del layout[item]
        taken = set(layout.values())
        doomed = [(item, item.ours) for item in self._places if item not in layout and item.ours]
        for item, ours in sorted(doomed, key=lambda pair: pair[1].path):
            if ours.path in left and ours.place.parent in layout and ours.place not in taken:
                layout[item] = ours.place
                _keep_ours(item, ours)

    def _changing_directories(self) -> set[int]:
        """Our directories in or below which a name changes."""
        found: dict[MergeItem, int] = {}
        for item in {*self._places, *self._layout}:
            places = self._places.get(item), self._layout.get(item)
            if places[0] != places[1] or _is_new(item):
                for parent in [place.parent for place in places if place]:
                    while parent and parent.ours and parent not in found:
                        found[parent], parent = parent.ours.node.inode, parent.ours.place.parent
        return set(found.values())

    def _is_changed_database(self, item: MergeItem) -> bool:
        return bool(_as_database(item)) and (_is_new(item) or self._layout.get(item) != self._places.get(item))

    async def _fill(self, items: list[MergeItem]) -> None:
        """Gives the items, which are in their final places, their content, attributes and hard links."""
        for item in items:
            if item.is_listed_directory:
                await self._copier.adjust(self._path(item), item.attributes)
        edited: dict[int, int] = {}
        for group in _hard_link_groups(item for item in items if item.theirs and not item.content.is_directory):
            first = group[0]
            inode = await self._keep(first) or await self._put(first)
            for item in group[1:]:
                await self._draft.link(self._path(item), inode)
            if first.ours and _is_same_inode_for_theirs(first) and _is_new(first):
                edited[first.ours.node.inode] = inode
        for item in items:
            if item.ours and not item.base and not item.theirs and item.ours.node.inode in edited:
                await self._draft.link(self._path(item), edited[item.ours.node.inode])

    async def _remove(self, doomed: list[MergeItem]) -> None:
        gone = set(doomed)
        for item in doomed:
            if self._places[item].parent not in gone:
                await self._draft.remove(self._path(item))
        for item in doomed:
            del self._occupants[self._places.pop(item)]

    async def _move_into_place(self, item: MergeItem, place: ItemPlace) -> None:
        """The item's parent must be in place already. A new file only reserves its place; _fill() creates it."""
        if occupant := self._occupants.get(place):
            self._record_place(occupant, ItemPlace(place.parent, await self._draft.step_aside(self._path(occupant))))
        old = self._path(item) if item.ours else None
        self._record_place(item, place)
        if old is not None:
            await self._draft.move(old, self._path(item))
        elif item.content.is_directory:  # history/git/ fills a .git
            await self._put(item)

    async def _keep(self, item: MergeItem) -> int | None:
        """Our inode, if it can be reused.

        It cannot if the content changes, if theirs split its hard links, or if new attributes would reach its other
        names.
        """
        if item.ours is None or _is_new(item):
            return None
        ours = item.ours.node
        is_alone = ours.attributes.nlink == 1 or _is_same_inode_for_theirs(item)
        if not (is_alone or have_same_attributes(ours.attributes, item.attributes)):
            return None
        if item.base:
            if (ours.inode, item.base.node.inode) in self._kept:
                return None
            self._kept.add((ours.inode, item.base.node.inode))
        if not have_same_attributes(ours.attributes, item.attributes):
            await self._copier.adjust(self._path(item), item.attributes)
        return ours.inode

    async def _put(self, item: MergeItem) -> int:
        return await self._copier.put(self._path(item), item.content, item.attributes, item.content.inode)

    def _record_place(self, item: MergeItem, place: ItemPlace) -> None:
        if item in self._places:
            del self._occupants[self._places[item]]
        self._places[item], self._occupants[place] = place, item

    def _path(self, item: MergeItem) -> bytes:
        names = []
        while parent := self._places[item].parent:
            names.append(b"/" + self._places[item].name)
            item = parent
        return b"".join(reversed(names))


def _hard_link_groups(items: Iterable[MergeItem]) -> list[list[MergeItem]]:
    """Groups the items that must end up as one inode. The first of each group supplies the content.

    Each item must exist in theirs, and must not be a directory.
    """
    groups: defaultdict[tuple[int | None, int], list[MergeItem]] = defaultdict(list)
    in_place: dict[int, list[MergeItem]] = {}
    for item in sorted(items, key=lambda item: not _is_same_inode_for_theirs(item)):
        assert item.theirs
        ours, theirs = item.ours and item.ours.node.inode, item.theirs.node.inode
        if _is_same_inode_for_theirs(item):
            group = groups[ours, theirs]
            in_place.setdefault(theirs, group)
        elif not item.is_as_theirs:
            group = groups[ours, theirs]
        elif theirs in in_place and ("ours" not in item.changed_by or in_place[theirs][0].is_as_theirs):
            group = in_place[theirs]
        else:
            group = groups[None, theirs]
        group.append(item)
    return list(groups.values())


def _is_same_inode_for_theirs(item: MergeItem) -> bool:
    """Whether theirs still has the base's inode. Then its changes apply to all of the file's hard links."""
    return item.base is not None and item.theirs is not None and item.base.node.inode == item.theirs.node.inode


def _keep_ours(item: MergeItem, ours: ItemState) -> None:
    item.content, item.attributes, item.stays_ours = ours.node, ours.node.attributes, True


def _as_database(item: MergeItem) -> Node | None:
    """Any of the item's nodes that is known to be a database."""
    nodes = (item.content, *(state.node for state in (item.ours, item.theirs) if state))
    return next((node for node in nodes if node.side_files is not None), None)


def _is_new(item: MergeItem) -> bool:
    """Whether the item needs content that ours does not have."""
    return item.ours is None or item.content is not item.ours.node
