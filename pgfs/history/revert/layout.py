"""Makes a tree of the outcomes, in the form that a merge's applier takes."""

from collections import defaultdict
from itertools import zip_longest

from pgfs.history.merge import items
from pgfs.history.merge.applying import paths_in
from pgfs.history.merge.items import Item, Place
from pgfs.history.merge.structure import Layout
from pgfs.history.nodes import Contents, Node
from pgfs.history.revert.lives import Life, Lives, Spot, path_of
from pgfs.history.revert.states import State, States
from pgfs.model.edits import Side
from pgfs.model.paths import spelled
from pgfs.model.reports import Conflict

Spots = dict[Life, frozenset[Spot]]


def settle(lives: Lives, outcomes: dict[Life, State], preferred: Side | None) -> tuple[Spots, list[Conflict]]:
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


def _collisions(spots: Spots) -> dict[Life, Conflict]:
    rivals: defaultdict[Spot, list[Life]] = defaultdict(list)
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


def _cycles(spots: Spots) -> dict[Life, Conflict]:
    reason = "moved back, it would lie inside itself"
    moved = [life for life in spots if life.is_directory and spots[life] and spots[life] != life.spots]
    return {life: Conflict(spelled(life.path), "cycle", reason) for life in moved if life in _above(life, spots)}


def _above(life: Life, spots: Spots) -> set[Life]:
    found, waiting = set[Life](), [life]
    while waiting:
        parents = {parent for parent, _ in spots[waiting.pop()]} - found
        found |= parents
        waiting += parents
    return found


def _is_within(life: Life, faults: dict[Life, Conflict], spots: Spots) -> bool:
    return bool(faults) and (life in faults or not faults.keys().isdisjoint(_above(life, spots)))


class Arrangement:
    """An item for each name of what changes, and for each directory above one."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.layout: Layout = {}

    async def build(self, spots: Spots, outcomes: dict[Life, State], states: States, contents: Contents) -> None:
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
        directories = {life: Item() for life in involved if life.is_directory}
        children: defaultdict[Item | None, list[tuple[Item, Place]]] = defaultdict(list)
        for number, life in enumerate(involved, 1):
            # The applier tells which names are one file by this inode.
            mark = items.State(Node(-number, wanted[life].attributes, ()), b"", Place(None, b""))
            for old, new in _pairs(life.spots, spots[life]) if life.last_spot else [(None, None)]:
                item = directories.get(life) or Item()
                item.content = present[life] if (present.get(life), wanted[life]) in same else wanted[life]
                item.attributes, item.theirs, item.is_as_theirs = wanted[life].attributes, mark, True
                if old or not life.last_spot:
                    place = Place(directories[old[0]], old[1]) if old else Place(None, b"")
                    item.base, item.ours = mark, items.State(present[life], path_of(old) if old else b"", place)
                if new or not life.last_spot:
                    place = Place(directories[new[0]], new[1]) if new else Place(None, b"")
                    children[place.parent].append((item, place))
                self.items.append(item)
        waiting = children[None]
        for item, place in waiting:  # it grows as it is read
            self.layout[item] = place
            waiting += sorted(children.get(item, ()), key=lambda child: child[1].name)

    def paths(self) -> dict[Item, bytes]:
        """Where each ends up."""
        return paths_in(self.layout)


def _pairs(old: frozenset[Spot], new: frozenset[Spot]) -> list[tuple[Spot | None, Spot | None]]:
    leaving, arriving = sorted(old - new, key=path_of), sorted(new - old, key=path_of)
    return [*((spot, spot) for spot in old & new), *zip_longest(leaving, arriving)]
