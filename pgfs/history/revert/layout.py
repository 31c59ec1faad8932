"""Turns the reverted files into a valid tree, in the form that merge/applier.py takes."""

import dataclasses
from collections import defaultdict
from itertools import zip_longest

import msgspec

from pgfs.history.merge import items
from pgfs.history.merge.items import ItemPlace, MergeItem
from pgfs.history.merge.placement import Layout, paths_in
from pgfs.history.revert.file_lineage import FileLineage, FileLineages, Link, path_of
from pgfs.history.revert.file_states import FileState, FileStates
from pgfs.history.sandbox_layer import OPAQUE, REDIRECT
from pgfs.history.trees.nodes import Contents, Node
from pgfs.model.changes import Conflict
from pgfs.model.conflict_choices import CANNOT
from pgfs.model.edits import Side
from pgfs.model.limits import LAYER_FILES
from pgfs.model.operations import flat_xattrs
from pgfs.model.paths import spelled

Links = dict[FileLineage, frozenset[Link]]
_MOVED = "this work moved a directory of the host here, and someone else has written in it since"
_STAYS = "keeps the directory, with only the others' files"


def settle(
    lineages: FileLineages, outcomes: dict[FileLineage, FileState], preferred: Side | None
) -> tuple[Links, list[Conflict]]:
    """The final links of every lineage, and the name collisions and cycles among them.

    Only preferring ours resolves such a conflict. Preferring theirs would remove someone else's file.
    """
    wanted = {lineage: outcome.links for lineage, outcome in outcomes.items()}
    while True:
        links = _with_parents({lineage: wanted.get(lineage, lineage.links) for lineage in lineages.all})
        faults = _collisions(links) or _cycles(links)
        yielding = [
            lineage for lineage in wanted if wanted[lineage] != lineage.links and _is_within(lineage, faults, links)
        ]
        if preferred != "ours" or not yielding:
            return links, list(faults.values())
        for lineage in yielding:
            del wanted[lineage]


def uncover_host(links: Links, outcomes: dict[FileLineage, FileState], states: FileStates) -> list[Conflict]:
    """Removes overlayfs's marks from directories of the sandbox layer whose creation is reverted.

    Such a directory stays if it holds others' files, but must no longer hide or redirect a directory of the host. This
    changes `outcomes`. The returned conflicts count only if no side is preferred.
    """
    conflicts = []
    for lineage, outcome in outcomes.items():
        stays = lineage.is_directory and not outcome.node and links[lineage]
        if stays and lineage.path.startswith(LAYER_FILES.encode()) and (node := states.now(lineage).node):
            marks = node.attributes.xattrs_by_name()
            if not marks.keys().isdisjoint(REDIRECT):
                conflicts.append(Conflict(spelled(lineage.path), "rename", _MOVED, _STAYS, _STAYS))
            kept = flat_xattrs(mark for mark in marks.items() if mark[0] not in OPAQUE + REDIRECT)
            attributes = msgspec.structs.replace(node.attributes, xattrs=kept)
            outcomes[lineage] = FileState(outcome.links, dataclasses.replace(node, attributes=attributes))
    return conflicts


class Arrangement:
    """The applier's input: an item for each link that changes and for each directory above one, and their layout."""

    def __init__(self) -> None:
        self.items: list[MergeItem] = []
        self.layout: Layout = {}

    async def build(
        self, links: Links, outcomes: dict[FileLineage, FileState], states: FileStates, contents: Contents
    ) -> None:
        involved = list({*outcomes, *(lineage for lineage in links if links[lineage] != lineage.links)})
        involved = [lineage for lineage in involved if lineage.links or links[lineage] or not lineage.last_link]
        seen = set(involved)
        for lineage in involved:  # it grows as it is read
            parents = {parent for parent, _ in lineage.links | links[lineage]} - seen
            seen |= parents
            involved += parents
        decided = {lineage: node for lineage in involved if lineage in outcomes and (node := outcomes[lineage].node)}
        looked_up = [lineage for lineage in involved if not (lineage.is_gone and lineage in decided)]
        present = dict(zip(looked_up, await states.latest(looked_up), strict=True))
        wanted = present | decided
        same = await contents.same((present[lineage], wanted[lineage]) for lineage in looked_up)
        directories = {lineage: MergeItem() for lineage in involved if lineage.is_directory}
        children: defaultdict[MergeItem | None, list[tuple[MergeItem, ItemPlace]]] = defaultdict(list)
        for number, lineage in enumerate(involved, 1):
            # A made-up inode number, by which the applier recognises the hard links of one file.
            identity = items.ItemState(Node(-number, wanted[lineage].attributes, ()), b"", ItemPlace(None, b""))
            for old, new in _pairs(lineage.links, links[lineage]) if lineage.last_link else [(None, None)]:
                item = directories.get(lineage) or MergeItem()
                item.content = present[lineage] if (present.get(lineage), wanted[lineage]) in same else wanted[lineage]
                item.attributes, item.theirs, item.is_as_theirs = wanted[lineage].attributes, identity, True
                if old or not lineage.last_link:
                    place = ItemPlace(directories[old[0]], old[1]) if old else ItemPlace(None, b"")
                    item.base, item.ours = (
                        identity,
                        items.ItemState(present[lineage], path_of(old) if old else b"", place),
                    )
                if new or not lineage.last_link:
                    place = ItemPlace(directories[new[0]], new[1]) if new else ItemPlace(None, b"")
                    children[place.parent].append((item, place))
                self.items.append(item)
        waiting = children[None]
        for item, place in waiting:  # it grows as it is read
            self.layout[item] = place
            waiting += sorted(children.get(item, ()), key=lambda child: child[1].name)

    def paths(self) -> dict[MergeItem, bytes]:
        """The final path of each item."""
        return paths_in(self.layout)


def _with_parents(links: Links) -> Links:
    """Keeps, or brings back, each directory that will have something in it."""
    waiting = list(links)
    while waiting:
        for parent, _ in links[waiting.pop()]:
            if parent.last_link and not links[parent]:
                links[parent] = frozenset([parent.last_link])
                waiting.append(parent)
    return links


def _collisions(links: Links) -> dict[FileLineage, Conflict]:
    reason = "the earlier file would return, but another is here now"
    rivals: defaultdict[Link, list[FileLineage]] = defaultdict(list)
    for lineage, own in links.items():
        for link in own:
            rivals[link].append(lineage)
    return {
        lineage: Conflict(spelled(path_of(link)), "collision", reason, "keeps the file that is here now", CANNOT)
        for link, group in rivals.items()
        if len(group) > 1
        for lineage in group
        if link not in lineage.links
    }


def _cycles(links: Links) -> dict[FileLineage, Conflict]:
    reason = "moving it back would put it inside itself"
    moved = [
        lineage for lineage in links if lineage.is_directory and links[lineage] and links[lineage] != lineage.links
    ]
    return {
        lineage: Conflict(spelled(lineage.path), "cycle", reason, "leaves it where it is now", CANNOT)
        for lineage in moved
        if lineage in _above(lineage, links)
    }


def _above(lineage: FileLineage, links: Links) -> set[FileLineage]:
    found, waiting = set[FileLineage](), [lineage]
    while waiting:
        parents = {parent for parent, _ in links[waiting.pop()]} - found
        found |= parents
        waiting += parents
    return found


def _is_within(lineage: FileLineage, faults: dict[FileLineage, Conflict], links: Links) -> bool:
    return bool(faults) and (lineage in faults or not faults.keys().isdisjoint(_above(lineage, links)))


def _pairs(old: frozenset[Link], new: frozenset[Link]) -> list[tuple[Link | None, Link | None]]:
    """Pairs each old link with a new one, so that a file is renamed where possible."""
    leaving, arriving = sorted(old - new, key=path_of), sorted(new - old, key=path_of)
    return [*((link, link) for link in old & new), *zip_longest(leaving, arriving)]
