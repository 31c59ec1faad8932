"""The items of a merge, and how they are built from the two sides' matchings."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pgfs.history.merge.matching import Matching
from pgfs.history.trees.nodes import Node, Tree
from pgfs.model import paths
from pgfs.model.changes import Conflict
from pgfs.model.edits import Side
from pgfs.model.operations import Attributes


class ItemPlace(NamedTuple):
    """A parent item and a name. Unlike a path, it stays the same when a directory above it is renamed."""

    parent: "MergeItem | None"
    name: bytes


class ItemState(NamedTuple):
    """An item as one of the three trees has it."""

    node: Node
    path: bytes
    place: ItemPlace


@dataclass(eq=False, slots=True)
class MergeItem:
    """One file or directory, followed through the base and both sides. A state is None where the tree lacks it.

    The merge's stages fill in the other fields. A file with several hard links has one item for each.
    """

    base: ItemState | None = None
    ours: ItemState | None = None
    theirs: ItemState | None = None
    pinned: Side | None = None
    """After a conflict, the side that decides whether the item exists, and where."""
    stays_ours: bool = False
    """The merge leaves the item alone, for example because it is ignored or outside the requested paths."""
    changed_by: tuple[Side, ...] = ()
    """The sides that changed its content or attributes."""
    is_as_theirs: bool = False
    """The merged content and attributes equal theirs."""
    log: Literal["open", "closed"] | None = None
    """Set if ours is a log file, which never conflicts. "open" means that a program has it open for appending."""
    content: Node = field(init=False)
    attributes: Attributes = field(init=False)
    """`content` and `attributes` are the result of the merge. FileMerger sets them."""

    @property
    def any_state(self) -> ItemState:
        state = self.ours or self.theirs or self.base
        assert state
        return state

    @property
    def is_listed_directory(self) -> bool:
        """A directory whose entries are items of their own, unlike .git."""
        return self.any_state.node.is_directory and not self.any_state.node.is_pruned

    @property
    def is_bytecode(self) -> bool:
        """Python's cache of a module. Python checks it against the source, so any version of it will do, or none."""
        parent, name = paths.split(self.any_state.path)
        return self.any_state.node.is_file and name.endswith(b".pyc") and parent.endswith(b"/__pycache__")

    def state(self, side: Side) -> ItemState | None:
        return self.ours if side == "ours" else self.theirs

    def is_moved(self, side: Side) -> bool:
        state = self.state(side)
        return self.base is not None and state is not None and state.place != self.base.place

    def place(self) -> ItemPlace | None:
        """Where the item ends up. None if it is deleted."""
        if self.stays_ours or self.pinned:
            state = self.state(self.pinned or "ours")
        elif self.base is None:
            state = self.ours or self.theirs
        elif self.ours and self.theirs:
            state = self.ours if self.is_moved("ours") else self.theirs
        else:
            state = None
        return state and state.place

    def conflict(self, kind: str, reason: str) -> Conflict:
        return Conflict(paths.spelled(self.any_state.path), kind, reason)


def gather(ours: Matching, theirs: Matching, ignored: Tree) -> list[MergeItem]:
    """Builds the items, the root first. Entries that both sides added in the same place become one item.

    `ignored` holds our ignored paths. They become items too, since they occupy their names.
    """
    items: list[MergeItem] = []
    in_base: dict[bytes, MergeItem] = {}
    for path in sorted(ours.base):
        place = _place(path, in_base)
        items.append(in_base.setdefault(path, MergeItem(base=ItemState(ours.base[path], path, place))))
    added: dict[tuple[ItemPlace, bool], MergeItem] = {}
    for matching in (ours, theirs):
        on_side = {new: in_base[old] for old, new in matching.pairs.items()}
        for path in sorted(matching.side):
            state = ItemState(matching.side[path], path, _place(path, on_side))
            if path not in on_side:
                key = (state.place, state.node.is_directory)
                if key not in added:
                    items.append(added.setdefault(key, MergeItem()))
                on_side[path] = added[key]
            if matching is ours:
                on_side[path].ours = state
            else:
                on_side[path].theirs = state
        if matching is ours:
            items += [
                MergeItem(ours=ItemState(node, p, _place(p, on_side)), stays_ours=True) for p, node in ignored.items()
            ]
    return items


def confine(items: list[MergeItem], wanted: Collection[bytes]) -> list[bytes]:
    """Limits a merge to the wanted paths, by setting `stays_ours` on all other items.

    Returns the paths that the merge covers, which include the old and new names of anything renamed.
    """
    covered, inside = set(wanted), set[MergeItem | None]()
    outside, count = items, -1
    while count != len(outside):
        count = len(outside)
        for item in outside:
            states = [state for state in (item.base, item.ours, item.theirs) if state]
            if any(state.place.parent in inside or paths.is_within(state.path, covered) for state in states):
                inside.add(item)
                covered.update(state.path for state in (item.base, item.theirs) if state)
        outside = [item for item in outside if item not in inside]
    for item in outside:
        item.stays_ours = True
    return paths.topmost(covered)


def _place(path: bytes, directories: dict[bytes, MergeItem]) -> ItemPlace:
    parent, name = paths.split(path)
    return ItemPlace(directories[parent] if path else None, name)
