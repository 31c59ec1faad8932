"""Decides the directory and name of each item, so that the result is a valid tree."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from pgfs.history.merge.items import ItemPlace, MergeItem
from pgfs.model.changes import Conflict
from pgfs.model.edits import Side
from pgfs.model.paths import spelled

Layout = dict[MergeItem, ItemPlace]
"""The final place of each item that exists after the merge. Parents come before their children."""


def paths_in(layout: Layout) -> dict[MergeItem, bytes]:
    found: dict[MergeItem, bytes] = {}
    for item, (parent, name) in layout.items():
        found[item] = found[parent] + b"/" + name if parent else b""
    return found


class Placement:
    """Finds conflicts of structure: renames, deletions, name collisions, orphans and cycles.

    Each conflict pins its items to one side, and then the layout is tried again. That ends, since each side alone is a
    valid tree. Where `choices` give two conflicts to sides that do not fit together, the items end up pinned to ours.
    """

    def __init__(self, items: Sequence[MergeItem], preferred: Side | None, choices: Mapping[str, Side]) -> None:
        self._items = items
        self._preferred = preferred
        self._choices = choices
        self._revived: set[MergeItem] = set()
        self._pins = 0
        self.conflicts: list[Conflict] = []

    def settle(self) -> Layout:
        for item in self._items:
            if not item.stays_ours:
                self._check(item)
        while True:
            pins = self._pins
            layout, reached = self._lay_out()
            if pins == self._pins:
                self._check_unreachable([item for item in self._items if item not in reached and item.place()])
            if pins == self._pins:
                return layout

    def _check(self, item: MergeItem) -> None:
        """Looks for a conflict within one item: two renames, or a deletion and a change."""
        base, ours, theirs = item.base, item.ours, item.theirs
        if base and ours and theirs:
            if item.is_moved("ours") and item.is_moved("theirs") and ours.place != theirs.place:
                reason = f"ours renamed it to {spelled(ours.path)}, and theirs to {spelled(theirs.path)}"
                self._resolve([item], Conflict(spelled(base.path), "rename", reason))
        elif base and (ours or theirs):
            keeper: Side = "ours" if ours else "theirs"
            deleter, parent = "theirs" if ours else "ours", base.place.parent
            if item.is_moved(keeper):
                reason = f"{deleter} deleted it, and {keeper} renamed it to {spelled(item.any_state.path)}"
                self._resolve([item], Conflict(spelled(base.path), "deletion", reason))
            elif keeper in item.changed_by and not item.is_listed_directory:
                self._resolve([item], item.conflict("deletion", f"{deleter} deleted it, and {keeper} changed it"))
            elif parent and parent.pinned and not (parent.ours and parent.theirs):
                item.pinned = parent.pinned

    def _lay_out(self) -> tuple[Layout, set[MergeItem]]:
        """Returns the layout, and the items that the root leads to. Directories with the same place are joined."""
        children: defaultdict[MergeItem | None, list[tuple[bytes, MergeItem]]] = defaultdict(list)
        for item in self._items:
            if place := item.place():
                children[place.parent].append((place.name, item))
        root = self._items[0]
        layout, reached, waiting = {root: ItemPlace(None, b"")}, {root}, [[root]]
        while waiting:
            directories = waiting.pop()
            rivals: defaultdict[bytes, list[MergeItem]] = defaultdict(list)
            for directory in directories:
                for name, item in children.get(directory, ()):
                    rivals[name].append(item)
            for name, group in rivals.items():
                group.sort(key=lambda item: (not item.stays_ours, item.ours is None))
                layout[group[0]] = ItemPlace(directories[0], name)
                reached.update(group)
                if len(group) > 1 and not all(item.is_listed_directory for item in group):
                    self._collide(group, name)
                elif group[0].is_listed_directory:
                    waiting.append(group)
        return layout, reached

    def _collide(self, group: list[MergeItem], name: bytes) -> None:
        states = [s for item in group for s in (item.ours, item.theirs) if s and s.place == item.place()]
        reason = " and ".join(map(_description, group))
        conflict = Conflict(spelled(states[0].path), "collision", f"{reason} would both be here")
        self._resolve(group, conflict)

    def _check_unreachable(self, unreachable: list[MergeItem]) -> None:
        """The root does not lead to these items, because a directory above them is deleted or part of a cycle."""
        parents = {item: place.parent for item in unreachable if (place := item.place()) and place.parent}
        for item, parent in parents.items():
            if parent not in parents:
                self._orphan(item, parent)
        if all(parent in parents for parent in parents.values()):
            seen: set[MergeItem] = set()
            for item in unreachable:
                trail = []
                while item not in seen:
                    seen.add(item)
                    trail.append(item)
                    item = parents[item]
                if item in trail:
                    cycle = trail[trail.index(item) :]
                    reason = "each side moved a directory into the other's, so it would lie inside itself"
                    moved = [i for i in cycle if i.base and (i.is_moved("ours") or i.is_moved("theirs"))]
                    self._resolve(
                        cycle, *(Conflict(spelled((i.base or i.any_state).path), "cycle", reason) for i in moved)
                    )

    def _orphan(self, item: MergeItem, parent: MergeItem) -> None:
        if parent.place():
            return
        is_cache = item.is_listed_directory and item.any_state.place.name == b"__pycache__" and not self._preferred
        if (item.stays_ours or is_cache) and item.ours and parent.ours:
            self._pin(parent, "ours")  # as git keeps a directory that still holds ignored files
            parent.stays_ours = True
        elif item.is_bytecode and not item.ours and not self._preferred:
            self._pin(item, "ours")  # ours has cleared the cache
        elif (
            parent.stays_ours
            and parent.theirs
            and not parent.pinned
            and (not parent.base or self._preferred == "theirs")
        ):
            self._pin(parent, "theirs")  # it lies above the paths that were asked for
            parent.stays_ours = False
        elif self._choices and item.pinned and not (parent.stays_ours or parent in self._revived):
            self._revived.add(parent)  # only once, or a collision could pin it back and forth for ever
            self._pin(parent, item.pinned)  # a file that was chosen to stay needs its directory
        else:
            deleter, keeper = ("theirs", "ours") if parent.ours else ("ours", "theirs")
            path = (item.ours if parent.ours else item.theirs) or item.any_state
            reason = f"{keeper} put it in {spelled(parent.any_state.path)}, which {deleter} deleted"
            self._resolve([item, parent], Conflict(spelled(path.path), "orphan", reason))

    def _resolve(self, items: list[MergeItem], *conflicts: Conflict) -> None:
        """Pins the items to the side that wins.

        A conflict that only follows from an earlier one is not reported, unless sides are chosen path by path: a choice
        for one path must not drop another.
        """
        chosen = next((self._choices[each.path] for each in conflicts if each.path in self._choices), None)
        winner = chosen or self._preferred
        free = [item for item in items if not (item.pinned or item.stays_ours)]
        if not free and winner == "theirs":
            why = "; theirs cannot win against a path that this merge leaves alone"
            self.conflicts += [Conflict(c.path, c.kind, c.reason + why) for c in conflicts]
        elif not free:
            is_settled = self._choices and winner and any(item.pinned == "theirs" for item in items)
            self.conflicts += () if is_settled else conflicts
        elif not winner and (self._choices or not any(item.pinned for item in items)):
            self.conflicts += conflicts
        for item in free:
            self._pin(item, winner or "ours")
        if not free:  # theirs cannot win against an item that the merge leaves alone
            for item in items:
                self._pin(item, "ours")

    def _pin(self, item: MergeItem, side: Side) -> None:
        self._pins += item.pinned != side
        item.pinned = side


def _description(item: MergeItem) -> str:
    side = "ours" if item.ours and item.ours.place == item.place() else "theirs"
    if item.base and (item.is_moved("ours") or item.is_moved("theirs")):
        return f"{spelled(item.base.path)} (renamed by {side})"
    kind = "a directory" if item.any_state.node.is_directory else "a file"
    return f"{kind} that {side} has" if item.base or item.stays_ours else f"{kind} that {side} added"
