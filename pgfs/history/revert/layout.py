"""Makes a tree of the outcomes, in the form that a merge's applier takes.

A directory of the layer may hide the host's, or stand for one that was moved. If its making is taken back while
it stays for others' files, that has to end.
"""

import dataclasses
from collections import defaultdict
from itertools import zip_longest

import msgspec

from pgfs.history.merge import items
from pgfs.history.merge.applier import paths_in
from pgfs.history.merge.items import ItemPlace, MergeItem
from pgfs.history.merge.placement import Layout
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, Spot, path_of
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.sandbox_layer import OPAQUE, REDIRECT
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model.changes import Conflict
from pgfs.model.edits import Side
from pgfs.model.limits import LAYER_FILES
from pgfs.model.operations import flat_xattrs
from pgfs.model.paths import spelled

Spots = dict[FileLineage, frozenset[Spot]]


def settle(
    lives: FileLineages, outcomes: dict[FileLineage, FileState], preferred: Side | None
) -> tuple[Spots, list[Conflict]]:
    """The names of all. Only ours can win here: for the other side to, someone else's file would have to go."""
    wanted = {life: outcome.spots for life, outcome in outcomes.items()}
    while True:
        spots = _with_parents({life: wanted.get(life, life.spots) for life in lives.all})
        faults = _collisions(spots) or _cycles(spots)
        yielding = [life for life in wanted if wanted[life] != life.spots and _is_within(life, faults, spots)]
        if preferred != "ours" or not yielding:
            return spots, list(faults.values())
        for life in yielding:
            del wanted[life]


def _with_parents(spots: Spots) -> Spots:
    """A directory stays, or comes back, for what is in it."""
    waiting = list(spots)
    while waiting:
        for parent, _ in spots[waiting.pop()]:
            if parent.last_spot and not spots[parent]:
                spots[parent] = frozenset([parent.last_spot])
                waiting.append(parent)
    return spots


def _collisions(spots: Spots) -> dict[FileLineage, Conflict]:
    rivals: defaultdict[Spot, list[FileLineage]] = defaultdict(list)
    for life, own in spots.items():
        for spot in own:
            rivals[spot].append(life)
    return {
        life: Conflict(spelled(path_of(spot)), "collision", "what was here would come back, and another is here now")
        for spot, group in rivals.items()
        if len(group) > 1
        for life in group
        if spot not in life.spots
    }


def _cycles(spots: Spots) -> dict[FileLineage, Conflict]:
    reason = "moved back, it would lie inside itself"
    moved = [life for life in spots if life.is_directory and spots[life] and spots[life] != life.spots]
    return {life: Conflict(spelled(life.path), "cycle", reason) for life in moved if life in _above(life, spots)}


def _above(life: FileLineage, spots: Spots) -> set[FileLineage]:
    found, waiting = set[FileLineage](), [life]
    while waiting:
        parents = {parent for parent, _ in spots[waiting.pop()]} - found
        found |= parents
        waiting += parents
    return found


def _is_within(life: FileLineage, faults: dict[FileLineage, Conflict], spots: Spots) -> bool:
    return bool(faults) and (life in faults or not faults.keys().isdisjoint(_above(life, spots)))


class Arrangement:
    """An item for each name of what changes, and for each directory above one."""

    def __init__(self) -> None:
        self.items: list[MergeItem] = []
        self.layout: Layout = {}

    async def build(
        self, spots: Spots, outcomes: dict[FileLineage, FileState], states: FileStates, contents: Contents
    ) -> None:
        involved = list({*outcomes, *(life for life in spots if spots[life] != life.spots)})
        involved = [life for life in involved if life.spots or spots[life] or not life.last_spot]
        seen = set(involved)
        for life in involved:  # it grows as it is read
            parents = {parent for parent, _ in life.spots | spots[life]} - seen
            seen |= parents
            involved += parents
        decided = {life: node for life in involved if life in outcomes and (node := outcomes[life].node)}
        looked_up = [life for life in involved if not (life.is_gone and life in decided)]
        present = dict(zip(looked_up, await states.latest(looked_up), strict=True))
        wanted = present | decided
        same = await contents.same((present[life], wanted[life]) for life in looked_up)
        directories = {life: MergeItem() for life in involved if life.is_directory}
        children: defaultdict[MergeItem | None, list[tuple[MergeItem, ItemPlace]]] = defaultdict(list)
        for number, life in enumerate(involved, 1):
            # The applier tells which names are one file by this inode.
            mark = items.ItemState(Node(-number, wanted[life].attributes, ()), b"", ItemPlace(None, b""))
            for old, new in _pairs(life.spots, spots[life]) if life.last_spot else [(None, None)]:
                item = directories.get(life) or MergeItem()
                item.content = present[life] if (present.get(life), wanted[life]) in same else wanted[life]
                item.attributes, item.theirs, item.is_as_theirs = wanted[life].attributes, mark, True
                if old or not life.last_spot:
                    place = ItemPlace(directories[old[0]], old[1]) if old else ItemPlace(None, b"")
                    item.base, item.ours = mark, items.ItemState(present[life], path_of(old) if old else b"", place)
                if new or not life.last_spot:
                    place = ItemPlace(directories[new[0]], new[1]) if new else ItemPlace(None, b"")
                    children[place.parent].append((item, place))
                self.items.append(item)
        waiting = children[None]
        for item, place in waiting:  # it grows as it is read
            self.layout[item] = place
            waiting += sorted(children.get(item, ()), key=lambda child: child[1].name)

    def paths(self) -> dict[MergeItem, bytes]:
        """Where each ends up."""
        return paths_in(self.layout)


def _pairs(old: frozenset[Spot], new: frozenset[Spot]) -> list[tuple[Spot | None, Spot | None]]:
    leaving, arriving = sorted(old - new, key=path_of), sorted(new - old, key=path_of)
    return [*((spot, spot) for spot in old & new), *zip_longest(leaving, arriving)]


_MOVED = "this work moved a directory of the host here, and someone else has written in it since"


def uncover_host(spots: Spots, outcomes: dict[FileLineage, FileState], states: FileStates) -> list[Conflict]:
    """Changes the outcomes. The conflicts are for when no side is preferred."""
    conflicts = []
    for life, outcome in outcomes.items():
        stays = life.is_directory and not outcome.node and spots[life]
        if stays and life.path.startswith(LAYER_FILES.encode()) and (node := states.now(life).node):
            marks = node.attributes.xattrs_by_name()
            if not marks.keys().isdisjoint(REDIRECT):
                conflicts.append(Conflict(spelled(life.path), "rename", _MOVED))
            kept = flat_xattrs(mark for mark in marks.items() if mark[0] not in OPAQUE + REDIRECT)
            attributes = msgspec.structs.replace(node.attributes, xattrs=kept)
            outcomes[life] = FileState(outcome.spots, dataclasses.replace(node, attributes=attributes))
    return conflicts
