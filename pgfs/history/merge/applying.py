"""Turns our tree into the merged one, moving what can be moved."""

from collections.abc import Sequence

from pgfs.history.copying import Copier
from pgfs.history.draft import Draft
from pgfs.history.merge.items import Item, Place
from pgfs.history.merge.structure import Layout
from pgfs.history.nodes import Node, have_same_attributes
from pgfs.history.survey import Survey


class Applier:
    def __init__(self, draft: Draft, survey: Survey, items: Sequence[Item], layout: Layout) -> None:
        self._draft, self._survey, self._layout = draft, survey, layout
        self._copier = Copier(draft, survey)
        self._places = {item: item.ours.place for item in items if item.ours}
        self._occupants = {place: item for item, place in self._places.items()}
        self._inodes: dict[tuple[int | None, int], int] = {}
        """From our inode and theirs, to the outcome's: names that were one file stay one."""
        self._of_theirs: dict[int, int] = {}
        self._of_ours: dict[int, int] = {}

    async def apply(self) -> None:
        await self._survey.contents.load(i.content for i in self._layout if _is_new(i))
        holding: set[Item | None] = set()
        for item in self._layout:
            while item in self._places and item not in holding:
                holding.add(item)
                item = self._places[item].parent or item
        await self._remove([item for item in self._places if item not in holding])
        for item, place in self._layout.items():
            if self._places.get(item) != place:
                await self._arrive(item, place)
        await self._remove([item for item in self._places if item not in self._layout])
        for item in self._layout:
            if item.ours and item.theirs:
                await self._update(item, item.ours.node, item.theirs.node)
        for item in self._layout:
            if not item.ours and not item.is_open_directory:
                await self._add(item)
            elif item.ours and not (item.theirs or item.is_fixed) and item.ours.node.inode in self._of_ours:
                await self._draft.link(self._path(item), self._of_ours[item.ours.node.inode])

    async def _remove(self, doomed: list[Item]) -> None:
        gone = set(doomed)
        for item in doomed:
            if self._places[item].parent not in gone:
                await self._draft.remove(self._path(item))
        for item in doomed:
            del self._occupants[self._places.pop(item)]

    async def _arrive(self, item: Item, place: Place) -> None:
        """Its parent has arrived already. A new file only reserves its place."""
        if occupant := self._occupants.get(place):
            self._settle(occupant, Place(place.parent, await self._draft.step_aside(self._path(occupant))))
        old = self._path(item) if item.ours else None
        self._settle(item, place)
        if old is not None:
            await self._draft.move(old, self._path(item))
        elif item.is_open_directory:
            await self._put(item)

    async def _update(self, item: Item, ours: Node, theirs: Node) -> None:
        path = self._path(item)
        if ours.is_closed:
            if _is_new(item):
                await self._copier.mirror(path, ours, theirs)
            return
        key, is_in_place = (ours.inode, theirs.inode), item.base is not None and item.base.node.inode == theirs.inode
        if key in self._inodes:
            await self._draft.link(path, self._inodes[key])
        elif not _is_new(item) and (
            ours.is_directory
            or ours.attributes.nlink == 1
            or is_in_place
            or have_same_attributes(ours.attributes, item.attributes)
        ):
            await self._copier.adjust(path, item.attributes)
            self._inodes[key] = ours.inode
        else:
            self._inodes[key] = await self._put(item)
            if is_in_place:
                self._of_ours[ours.inode] = self._inodes[key]
        self._of_theirs.setdefault(theirs.inode, self._inodes[key])

    async def _add(self, item: Item) -> None:
        node = item.any.node
        if node.is_closed:
            await self._copier.mirror(self._path(item), None, node)
        elif node.inode in self._of_theirs:
            await self._draft.link(self._path(item), self._of_theirs[node.inode])
        else:
            self._of_theirs[node.inode] = await self._put(item)

    async def _put(self, item: Item) -> int:
        return await self._copier.put(self._path(item), item.content, item.attributes, item.content.inode)

    def _settle(self, item: Item, place: Place) -> None:
        if item in self._places:
            del self._occupants[self._places[item]]
        self._places[item], self._occupants[place] = place, item

    def _path(self, item: Item) -> bytes:
        names = []
        while parent := self._places[item].parent:
            names.append(b"/" + self._places[item].name)
            item = parent
        return b"".join(reversed(names))


def _is_new(item: Item) -> bool:
    return item.ours is None or item.content is not item.ours.node
