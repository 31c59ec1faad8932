"""Decides which of the merged names are one file."""

from collections import defaultdict
from collections.abc import Iterable

from pgfs.history.merge.items import Item


def hard_links(items: Iterable[Item]) -> list[list[Item]]:
    """Of items that theirs has, none a directory. The first of each group says what the file holds."""
    groups: defaultdict[tuple[int | None, int], list[Item]] = defaultdict(list)
    in_place: dict[int, list[Item]] = {}
    for item in sorted(items, key=lambda item: not is_same_inode_for_theirs(item)):
        assert item.theirs
        ours, theirs = item.ours and item.ours.node.inode, item.theirs.node.inode
        if is_same_inode_for_theirs(item):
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


def is_same_inode_for_theirs(item: Item) -> bool:
    """So whatever theirs did to it, it did under all its names."""
    return item.base is not None and item.theirs is not None and item.base.node.inode == item.theirs.node.inode
