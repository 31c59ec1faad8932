"""An item is one file or directory, followed through the base and both sides."""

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
    parent: "MergeItem | None"
    name: bytes


class ItemState(NamedTuple):
    node: Node
    path: bytes
    place: ItemPlace


@dataclass(eq=False, slots=True)
class MergeItem:
    base: ItemState | None = None
    ours: ItemState | None = None
    theirs: ItemState | None = None
    pinned: Side | None = None
    """The side that says whether and where it is, after a conflict."""
    stays_ours: bool = False
    """It is no part of this merge, and stays as ours has it."""
    changed_by: tuple[Side, ...] = ()
    """In content or attributes."""
    is_as_theirs: bool = False
    """Ours adds nothing to its content or attributes."""
    log: Literal["open", "closed"] | None = None
    """Ours is a log, which never conflicts."""
    content: Node = field(init=False)
    attributes: Attributes = field(init=False)
    """Like `content`, the outcome."""

    @property
    def any_state(self) -> ItemState:
        state = self.ours or self.theirs or self.base
        assert state
        return state

    @property
    def is_listed_directory(self) -> bool:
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
        """Where it ends up, if anywhere."""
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
    """The root comes first. What both sides added in one place is one item. `bystanders` are our ignored paths."""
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
    """Fixes all that these paths do not concern. Returns them with the other ends of their renames."""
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
